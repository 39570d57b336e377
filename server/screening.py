"""Checks on what sites send, before any of it is stored or summed. Each raises ValueError."""

from collections.abc import Sequence

import torch
from torch import Tensor

from fedslide.common.batches import Offer
from fedslide.common.fusion import GRID
from fedslide.common.messages import Assessment, Description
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


def check_assessment(assessment: Assessment, offers: Sequence[Offer], width: int) -> None:
    if len(assessment.references) != len(offers):
        raise ValueError("its references are not of the batches asked for")
    for references, offer in zip(assessment.references, offers, strict=True):
        check_tensor("a reference", references, len(offer.patients), width)
    for score in assessment.scores:
        for sums, most in ((score.brier, 2), (score.correct, 1)):
            check_tensor("a score", sums, len(GRID))
            if sums.min() < 0 or sums.max() > 1.001 * most * score.patients:
                raise ValueError("a score is impossible")
