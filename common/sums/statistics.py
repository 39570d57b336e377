"""Cohort statistics: what a site tells the coordinator, once, about each batch's frozen features."""

import math
from collections.abc import Sequence

import torch
from pydantic import Field
from torch import Tensor

from fedslide.common.storage.tensor_records import TensorRecord, check_tensor
from fedslide.common.sums.batches import Offer
from fedslide.common.sums.protocol import AnySum, Expected, Over
from fedslide.common.sums.scatter import Scatter
from fedslide.common.sums.sketch import SKETCH_WIDTH, Directions, check_directions
from fedslide.common.tasks.task import ClassName

LEAST_VARIATION = 0.1


class BatchStatistics(TensorRecord):
    """Rows of the means follow `labels`. Each patient's slides are averaged first, so a patient counts once."""

    task: str
    labels: tuple[str, ...]
    patients: tuple[int, ...]
    sketch_means: Tensor  # [classes, 4096]
    sketch_scatter: Scatter  # of patients about their class
    slide_means: Tensor  # [classes, D]
    slide_scatter: Scatter  # of patients about their class
    region_scatter: Scatter  # of regions about their slide
    patch_variance: Tensor | None  # [D], of patches about their region
    mean_noise: float = Field(default=0, ge=0, le=10)
    """Only in format 1: the means have noise of this many times `sqrt(scatter.mean_variance / patients)`."""


class CohortStatistics(AnySum[BatchStatistics]):
    """A site cuts its scatter down to its own leading directions, so one patient's part in it has no bound."""

    kind, over = "statistics", Over.BATCH
    sketch_matrix: Directions
    """`[D, 4096]`, or `[D, 0]` where there is no use for sketches."""

    def check_request(self, features: int) -> None:
        check_directions(self.sketch_matrix, features, SKETCH_WIDTH * bool(math.prod(self.sketch_matrix.shape)))

    def screen(self, subtotals: Sequence[BatchStatistics], expected: Expected) -> None:
        width, sketch_width = self.sketch_matrix.shape
        if len(subtotals) != len(expected.offers):
            raise ValueError("it is not of the batches asked for")
        for batch, offer in zip(subtotals, expected.offers, strict=True):
            if (batch.task, *zip(batch.labels, batch.patients, strict=True)) != (offer.task, *offer.patients.items()):
                raise ValueError("its counts are not those announced")
            check_tensor("a class mean", batch.sketch_means, len(batch.labels), sketch_width)
            check_tensor("a class mean", batch.slide_means, len(batch.labels), width)
            scatters = batch.sketch_scatter, batch.slide_scatter, batch.region_scatter
            for scatter, columns in zip(scatters, (sketch_width, width, width), strict=True):
                scatter.check(columns)
                if not len(scatter.directions) <= scatter.count == sum(batch.patients):
                    raise ValueError("a scatter is impossible")
            if batch.patch_variance is not None:
                check_tensor("the patch variance", batch.patch_variance, width)
                if batch.patch_variance.min() < 0 or batch.patch_variance.double().mean() > 4:
                    raise ValueError("the patch variance is impossible")
            _check_possible(batch, offer, width)


def _check_possible(batch: BatchStatistics, offer: Offer, width: int) -> None:
    """Every row has a mean square of one. The means and the two scatters share that out, so false counts show."""
    counts, slack = torch.tensor(batch.patients, dtype=torch.float64), 1e-4
    varied = batch.slide_scatter.mean_variance + batch.region_scatter.mean_variance
    left = 1 - float(counts @ batch.slide_means.double().square().mean(1) / counts.sum())
    # So do the random features, whose fifth root can only be smaller.
    of_sketches = (
        float(batch.sketch_means.double().square().mean(1).max().nan_to_num(1)) + batch.sketch_scatter.mean_variance
    )
    if (
        varied > left + slack
        or batch.sketch_scatter.mean_variance > 1
        or not 0.05 < of_sketches < 1.5
        or batch.mean_noise
    ):
        raise ValueError("its means and scatter cannot be those of any bags")
    # What is missing is how one patient's slides differ, which is never nearly all.
    if varied < LEAST_VARIATION * (left - slack) and counts.sum() >= 4 * len(counts):
        raise ValueError("its scatter is too small for the patients that it counts")
    if offer.policy and len(batch.slide_scatter.directions) < min(width, offer.policy.directions(max(batch.patients))):
        raise ValueError("it does not follow from its counts and the site's own policy")


# Below, the batches' class means are stacked, with a row for each class of each batch.


def labels_of(batches: Sequence[BatchStatistics], classes: Sequence[ClassName]) -> Tensor:
    return torch.tensor([classes.index(ClassName(batch.task, label)) for batch in batches for label in batch.labels])


def counts_of(batches: Sequence[BatchStatistics]) -> Tensor:
    return torch.tensor([count for batch in batches for count in batch.patients])


def class_shares(labels: Tensor, counts: Tensor) -> Tensor:
    """`[classes, rows]`: times the stacked means, it gives each class's mean over all its patients."""
    patients = (torch.arange(int(labels.max()) + 1)[:, None] == labels) * counts
    return patients / patients.sum(1, keepdim=True)
