"""The closed-form head: a linear discriminant on the sketch, solved from sums of cohort statistics."""

from collections.abc import Sequence
from typing import Self

import torch
from torch import Tensor

from fedslide.common.settings import Settings
from fedslide.common.statistics import BatchStatistics, Scatter
from fedslide.common.tasks.task import ClassName
from fedslide.common.tensor_records import TensorRecord

# Every site is sent each model. With all of the scatter, a model would grow with the number of sites.
DIRECTIONS_KEPT = 512


class Moments(TensorRecord):
    means: Tensor  # [classes, 4096]
    scatter: Scatter  # of patients about their class, within and between sites
    shrinkage: float
    allowances: Tensor  # [classes], as shares of the squared distance to the nearest other class


class ClosedFormHead(TensorRecord):
    matrix: Tensor  # [D, 4096], the sketch's random directions
    moments: Moments
    weight: Tensor  # [classes, 4096]
    bias: Tensor  # [classes]

    @classmethod
    def solve(cls, matrix: Tensor, moments: Moments) -> Self:
        """Equal priors, and an allowance for each class.

        A class mean carries the marks of the hospitals that it came from, and so lies further from a new hospital's
        slides than it should. That costs most to the classes from few sites.
        """
        means = moments.means.double()
        centre = means.mean(0)
        weight = _divide(means - centre, moments.scatter, moments.shrinkage)
        products = weight @ (means - centre).T
        lengths = products.diag()
        apart = (lengths[:, None] + lengths - 2 * products).fill_diagonal_(torch.inf).amin(1).nan_to_num(posinf=0)
        bias = moments.allowances * apart - lengths / 2 - weight @ centre
        kept = moments.replace(scatter=moments.scatter.within(DIRECTIONS_KEPT))
        return cls(matrix=matrix, moments=kept, weight=weight.float(), bias=bias.float())

    def scores(self, sketches: Tensor) -> Tensor:
        """`[B, classes]`: each class's log-likelihood, up to a term that is the same for all."""
        return torch.addmm(self.bias, sketches, self.weight.T)


def sum_moments(
    sites: Sequence[str], batches: Sequence[BatchStatistics], classes: Sequence[ClassName], settings: Settings
) -> Moments:
    """`sites` has each batch's. Everything is a sum over batches, so their order changes nothing but rounding."""
    labels = torch.tensor([classes.index(ClassName(b.task, label)) for b in batches for label in b.labels])
    owners = torch.tensor([sites.index(site) for site, batch in zip(sites, batches, strict=True) for _ in batch.labels])
    counts = torch.tensor([count for batch in batches for count in batch.patients], dtype=torch.float64)
    batch_means = torch.cat([batch.sketch_means for batch in batches]).double()
    shares = (torch.arange(len(classes))[:, None] == labels) * counts
    shares /= shares.sum(1, keepdim=True)
    means = shares @ batch_means
    between = ((settings.site_scatter_weight * counts).sqrt()[:, None] * (batch_means - means[labels])).float()
    parts = [*(batch.sketch_scatter for batch in batches), Scatter(directions=between, remainder=0, count=0)]
    same_site_chance = shares.new_zeros(len(classes), len(sites)).index_add_(1, owners, shares).square().sum(1)
    return Moments(
        means=means.float(),
        scatter=Scatter.total(parts),
        shrinkage=settings.shrinkage,
        allowances=(settings.new_site_allowance * same_site_chance).float(),
    )


def _divide(rows: Tensor, scatter: Scatter, shrinkage: float) -> Tensor:
    """`rows` times the inverse of the shrunken covariance, by the Woodbury identity."""
    directions = scatter.directions.double()
    mean_variance = float(directions.square().sum()) / directions.shape[1] + scatter.remainder
    ridge = max(scatter.remainder + shrinkage * mean_variance, 1e-6)
    inner = directions @ directions.T + ridge * torch.eye(len(directions), dtype=torch.float64)
    explained = torch.cholesky_solve(directions @ rows.T, torch.linalg.cholesky(inner)).T @ directions
    return (rows - explained) * (scatter.count / ridge)
