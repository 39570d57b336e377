"""Turning what sites send into one answer. These are pure functions."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from fedslide.common.classifier import Architecture
from fedslide.common.familiarity import TaskShape
from fedslide.common.messages import Population, Variation
from fedslide.common.statistics import BatchStatistics, Scatter
from fedslide.common.tasks.task import ClassName

LEAST_SPREAD, USUAL_SPREAD = 0.35, 0.6


def average(changes: Mapping[str, Tensor], weights: Mapping[str, float]) -> Tensor:
    total = sum(weights[site] for site in changes)
    mean = torch.zeros_like(next(iter(changes.values())))
    for site in sorted(changes):
        mean.add_(changes[site], alpha=weights[site] / total)
    return mean


def magnifying(architecture: Architecture, batches: Sequence[BatchStatistics]) -> Architecture:
    """Some encoders' rows all point almost the same way. A network learns nothing from them unless they are spread."""
    counts = torch.tensor([count for batch in batches for count in batch.patients], dtype=torch.float64)
    centre = counts / counts.sum() @ torch.cat([batch.slide_means for batch in batches]).double()
    # Rows have a mean square of one, so their variance is what the centre's leaves of it.
    spread = max(1 - float(centre.square().mean()), 1e-6) ** 0.5
    if spread >= LEAST_SPREAD:
        return architecture
    return architecture.replace(centre=tuple(centre.tolist()), gain=USUAL_SPREAD / spread)


def population(
    sites: Sequence[str], batches: Sequence[BatchStatistics], references: Sequence[Tensor], classes: Sequence[ClassName]
) -> Population:
    """The Gaussians for stand-ins. The first three arguments have one entry for each batch."""
    return Population(
        sites=tuple(site for site, batch in zip(sites, batches, strict=True) for _ in batch.labels),
        labels=torch.tensor([classes.index(ClassName(b.task, label)) for b in batches for label in b.labels]),
        patients=torch.tensor([count for batch in batches for count in batch.patients]),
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


def task_shape(batches: Sequence[BatchStatistics]) -> TaskShape:
    """From all the batches of one task. Its scatter is that of regions, of slides, and between the batches."""
    labels = [label for batch in batches for label in batch.labels]
    classes = sorted(set(labels))
    rows = torch.tensor([classes.index(label) for label in labels])
    counts = torch.tensor([count for batch in batches for count in batch.patients], dtype=torch.float32)
    batch_means = torch.cat([batch.slide_means for batch in batches])
    shares = (torch.arange(len(classes))[:, None] == rows) * counts
    means = shares / shares.sum(1, keepdim=True) @ batch_means
    between = Scatter(directions=counts.sqrt()[:, None] * (batch_means - means[rows]), remainder=0, count=0)
    parts = [part for batch in batches for part in (batch.slide_scatter, batch.region_scatter.replace(count=0))]
    return TaskShape.of(batches[0].task, means, Scatter.total([*parts, between]))
