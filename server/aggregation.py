"""Turning what sites send into one answer. These are pure functions."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from fedslide.common.classifier import Architecture
from fedslide.common.fusion import GRID, Fusion
from fedslide.common.messages import GroupScore, Population, Variation
from fedslide.common.statistics import BatchStatistics, Scatter
from fedslide.common.tasks.task import ClassName
from fedslide.server.state import TaskScore

PATIENTS_TO_CALIBRATE = 10
# The summed Brier score that a fusion must gain for each unit of squared distance from the default.
PULL_TO_DEFAULT = 0.25
LEAST_SPREAD, USUAL_SPREAD = 0.35, 0.6


def average(changes: Mapping[str, Tensor], weights: Mapping[str, float]) -> Tensor:
    total = sum(weights[site] for site in changes)
    mean = torch.zeros_like(next(iter(changes.values())))
    for site in sorted(changes):
        mean.add_(changes[site], alpha=weights[site] / total)
    return mean


def fit_fusion(scores: Sequence[GroupScore]) -> tuple[Fusion, bool]:
    """The grid's point of least Brier score, and whether there were validation patients enough to choose it.

    Unlike log-loss, that score is bounded, so that a few mislabelled patients cannot decide the fusion.
    """
    default = Fusion()
    if sum(score.patients for score in scores) < PATIENTS_TO_CALIBRATE:
        return default, False
    # Without the pull, a few patients who are all right would choose the sharpest temperature there is.
    points = torch.tensor([(fusion.hit_share, fusion.temperature) for fusion in GRID])
    distance = (5 * (points[:, 0] - default.hit_share)).square() + (points[:, 1] / default.temperature).log().square()
    loss = torch.stack([score.brier for score in scores]).sum(0)
    return GRID[int((loss + PULL_TO_DEFAULT * distance).argmin())], True


def task_score(scores: Sequence[GroupScore], task: str, fusion: Fusion) -> TaskScore | None:
    own = [score for score in scores if score.task == task]
    if not own:
        return None
    patients = sum(score.patients for score in own)
    return TaskScore(
        patients=patients, accuracy=sum(float(score.correct[GRID.index(fusion)]) for score in own) / patients
    )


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
