"""Checks on what sites send, before any of it is stored or summed. Each raises ValueError."""

from collections.abc import Sequence

import torch
from torch import Tensor

from fedslide.common.abstention import DISTANCE_EDGES, PROBABILITY_EDGES
from fedslide.common.batches import Offer
from fedslide.common.fusion import GRID
from fedslide.common.messages import Assessment, Description, Tallies
from fedslide.common.statistics import SKETCH_WIDTH


def check_tensor(name: str, tensor: Tensor, *shape: int) -> None:
    if tensor.dtype != torch.float32 or tensor.shape != shape:
        raise ValueError(f"{name} has the wrong type or shape")
    if not tensor.isfinite().all():
        raise ValueError(f"{name} is not finite")


def check_description(description: Description, offers: Sequence[Offer], width: int) -> None:
    if len(description.statistics) != len(offers):
        raise ValueError("it is not of the batches asked for")
    for batch, offer in zip(description.statistics, offers, strict=True):
        if (batch.task, batch.labels, batch.patients) != (
            offer.task,
            tuple(offer.patients),
            tuple(offer.patients.values()),
        ):
            raise ValueError("its counts are not those announced")
        check_tensor("a class mean", batch.sketch_means, len(batch.labels), SKETCH_WIDTH)
        check_tensor("a class mean", batch.slide_means, len(batch.labels), width)
        patients = sum(batch.patients)
        for scatter, columns in (
            (batch.sketch_scatter, SKETCH_WIDTH),
            (batch.slide_scatter, width),
            (batch.region_scatter, width),
        ):
            check_tensor("a scatter", scatter.directions, scatter.directions.numel() // columns, columns)
            if scatter.remainder < 0 or scatter.count != patients or len(scatter.directions) > patients:
                raise ValueError("a scatter is impossible")
        if batch.patch_variance is not None:
            check_tensor("the patch variance", batch.patch_variance.sqrt(), width)


def check_assessment(assessment: Assessment, offers: Sequence[Offer], width: int, has_shapes: bool) -> None:
    """`width` is the network's, or 0."""
    if len(assessment.references) != (len(offers) if width else 0):
        raise ValueError("its references are not of the batches asked for")
    if len(assessment.usual_distances) != (len(offers) if has_shapes else 0) or any(
        abs(d) > 30 for d in assessment.usual_distances
    ):
        raise ValueError("its distances are impossible")
    for references, offer in zip(assessment.references, offers, strict=False):
        check_tensor("a reference", references, len(offer.patients), width)
    for score in assessment.scores:
        for sums, most in ((score.brier, 2), (score.correct, 1)):
            check_tensor("a score", sums, len(GRID))
            if sums.min() < 0 or sums.max() > 1.001 * most * score.patients:
                raise ValueError("a score is impossible")


def check_tallies(tallies: Tallies) -> None:
    for group in tallies.groups:
        for counts, edges in (
            (group.answers, PROBABILITY_EDGES),
            (group.right_answers, PROBABILITY_EDGES),
            (group.distances, DISTANCE_EDGES),
        ):
            check_tensor("a histogram", counts, len(edges))
            if (
                counts.min() < 0
                or counts.sum() > 1.001 * group.patients
                or (group.right_answers > group.answers + 1e-4).any()
            ):
                raise ValueError("a histogram is impossible")
