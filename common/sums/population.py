"""The Gaussians that sites draw stand-ins from."""

from collections.abc import Sequence

import torch
from torch import Tensor

from fedslide.common.storage.tensor_records import TensorRecord
from fedslide.common.sums.scatter import Scatter
from fedslide.common.sums.statistics import BatchStatistics, counts_of, labels_of
from fedslide.common.tasks.task import ClassName


class Variation(TensorRecord):
    """How a task's bags vary about their class mean, summed over all sites."""

    slides: Scatter
    regions: Scatter
    patch_variance: Tensor | None


class Population(TensorRecord):
    """The Gaussians that stand-ins are drawn from. Each row is one class of one batch."""

    sites: tuple[str, ...]
    labels: Tensor  # [rows], indices into the classes
    patients: Tensor  # [rows]
    means: Tensor  # [rows, D]
    references: Tensor  # [rows, width], the PPGD targets; zero for the stage's own batches
    variation: dict[str, Variation]


def population_of(
    sites: Sequence[str], batches: Sequence[BatchStatistics], references: Sequence[Tensor], classes: Sequence[ClassName]
) -> Population:
    """The Gaussians for stand-ins. The first three arguments have one entry for each batch."""
    return Population(
        sites=tuple(site for site, batch in zip(sites, batches, strict=True) for _ in batch.labels),
        labels=labels_of(batches, classes),
        patients=counts_of(batches),
        means=torch.cat([batch.slide_means for batch in batches]),
        references=torch.cat(list(references)),
        variation={
            task: _variation([b for b in batches if b.task == task]) for task in sorted({b.task for b in batches})
        },
    )


def _variation(batches: Sequence[BatchStatistics]) -> Variation:
    patched = [(sum(batch.patients), batch.patch_variance) for batch in batches if batch.patch_variance is not None]
    patients = sum(count for count, _ in patched)
    return Variation(
        slides=Scatter.total([batch.slide_scatter for batch in batches]),
        regions=Scatter.total([batch.region_scatter for batch in batches]),
        patch_variance=torch.stack([count / patients * variance for count, variance in patched]).sum(0)
        if patched
        else None,
    )
