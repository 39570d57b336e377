"""The closed-form head: a linear discriminant on the sketch, solved from sums of cohort statistics."""

from collections.abc import Sequence
from typing import Self

import torch
from torch import Tensor

from fedslide.common.statistics import BatchStatistics, Scatter
from fedslide.common.tasks.task import ClassName
from fedslide.common.tensor_records import TensorRecord


class ClosedFormHead(TensorRecord):
    matrix: Tensor  # [D, 4096], the sketch's random directions
    means: Tensor  # [classes, 4096]
    scatter: Scatter  # of patients about their class, within and between sites
    weight: Tensor  # [classes, 4096]
    bias: Tensor  # [classes]

    @classmethod
    def solve(
        cls, matrix: Tensor, batches: Sequence[BatchStatistics], classes: Sequence[ClassName], shrinkage: float
    ) -> Self:
        """Equal priors. Everything is a sum over batches, so their order changes nothing but rounding."""
        labels = torch.tensor([classes.index(ClassName(b.task, label)) for b in batches for label in b.labels])
        counts = torch.tensor([count for batch in batches for count in batch.patients], dtype=torch.float64)
        site_means = torch.cat([batch.sketch_means for batch in batches]).double()
        membership = (torch.arange(len(classes))[:, None] == labels) * counts
        means = membership @ site_means / membership.sum(1, keepdim=True)
        between_sites = (counts.sqrt()[:, None] * (site_means - means[labels])).float()
        parts = [batch.sketch_scatter for batch in batches]
        scatter = Scatter.total([*parts, Scatter(directions=between_sites, remainder=0, count=0)])
        weight = _divide(means - means.mean(0), scatter, shrinkage)
        bias = -0.5 * (weight * (means + means.mean(0))).sum(1)
        return cls(matrix=matrix, means=means.float(), scatter=scatter, weight=weight.float(), bias=bias.float())

    def scores(self, sketches: Tensor) -> Tensor:
        """`[B, classes]`: each class's log-likelihood, up to a term that is the same for all."""
        return torch.addmm(self.bias, sketches, self.weight.T)


def _divide(rows: Tensor, scatter: Scatter, shrinkage: float) -> Tensor:
    """`rows` times the inverse of the shrunken covariance, by the Woodbury identity."""
    directions = scatter.directions.double()
    mean_variance = float(directions.square().sum()) / directions.shape[1] + scatter.remainder
    ridge = max(scatter.remainder + shrinkage * mean_variance, 1e-6)
    inner = directions @ directions.T + ridge * torch.eye(len(directions), dtype=torch.float64)
    explained = torch.cholesky_solve(directions @ rows.T, torch.linalg.cholesky(inner)).T @ directions
    return (rows - explained) * (scatter.count / ridge)
