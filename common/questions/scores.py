"""Accuracy, AUC and calibration, as pure functions. Accuracies are percentages."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float64]
Integers = NDArray[np.int64]
Labels = NDArray[np.generic]

NEVER = -1e30
"""The log-probability of a class that a model does not have."""


# Below, `weights [resamples, slides]` counts each slide so many times, and there is a score for each resample. That
# gives a thousand resamples in one product, where scikit-learn, which the tests compare with, takes a call for each.


def accuracies(predicted: Labels, truth: Labels, weights: Floats) -> Floats:
    return np.asarray(100 * weights @ (predicted == truth) / weights.sum(1))


def balanced_accuracies(predicted: Labels, truth: Labels, weights: Floats) -> Floats:
    """The mean recall over the classes that occur."""
    classes = (truth == label for label in np.unique(truth))
    return np.asarray(np.nanmean([accuracies(predicted[own], truth[own], weights[:, own]) for own in classes], 0))


def aucs(scores: Floats, positive: NDArray[np.bool_], weights: Floats) -> Floats:
    """The chance that a positive outscores a negative, with ties as a half. NaN unless there are both."""
    negatives = np.flatnonzero(~positive)[scores[~positive].argsort()]
    passed = np.pad(weights[:, negatives].cumsum(1), ((0, 0), (1, 0)))
    below, at_most = (np.searchsorted(scores[negatives], scores[positive], side) for side in ("left", "right"))
    beaten = (weights[:, positive] * (passed[:, below] + passed[:, at_most])).sum(1) / 2
    return np.asarray(beaten / weights[:, positive].sum(1) / passed[:, -1])


def accuracy(predicted: Labels, truth: Labels) -> float:
    return float(accuracies(predicted, truth, np.ones((1, len(truth))))[0])


def balanced_accuracy(predicted: Labels, truth: Labels) -> float:
    return float(balanced_accuracies(predicted, truth, np.ones((1, len(truth))))[0])


def auc(scores: Floats, positive: NDArray[np.bool_]) -> float | None:
    return float(aucs(scores, positive, np.ones((1, len(scores))))[0]) if 0 < positive.mean() < 1 else None


def mean_of(values: Sequence[float | None]) -> float | None:
    known = [value for value in values if value is not None]
    return float(np.mean(known)) if known else None


# Below, `sureness` is each answer's probability, and `right` whether it was right.


class Bin(NamedTuple):
    slides: int
    sureness: float
    accuracy: float


def reliability(sureness: Floats, right: NDArray[np.bool_]) -> list[Bin]:
    """Of ten, the equally wide bins of probability that hold any slide. Both means are fractions."""
    index = np.ceil(sureness * 10).clip(1, 10)
    return [
        Bin(int(own.sum()), float(sureness[own].mean()), float(right[own].mean()))
        for own in (index == n for n in np.unique(index))
    ]


def calibration_error(sureness: Floats, right: NDArray[np.bool_]) -> float:
    """ECE, with ten bins."""
    return sum(part.slides * abs(part.sureness - part.accuracy) for part in reliability(sureness, right)) / len(right)


def accuracy_by_coverage(sureness: Floats, right: NDArray[np.bool_]) -> Floats:
    """The accuracy of the surest slide, of the surest two, and so on. Ties count in no order."""
    _, tie, sizes = np.unique(-sureness, return_inverse=True, return_counts=True)
    return np.asarray(100 * (np.bincount(tie, right) / sizes).repeat(sizes).cumsum() / np.arange(1, len(right) + 1))


ABSTENTION_HEADINGS = {
    "ece": "ECE",
    "surest_70_acc": "ACC of the surest 70%",
    "ok_acc": "ACC when ok",
    "ok_share": "ok, %",
    "uncertain_share": "uncertain, %",
    "unfamiliar_share": "unfamiliar, %",
}


def abstention_measures(sureness: Floats, right: NDArray[np.bool_], verdicts: Labels) -> dict[str, float | None]:
    answered = verdicts == "ok"
    return {
        "ece": calibration_error(sureness, right),
        "surest_70_acc": float(accuracy_by_coverage(sureness, right)[math.ceil(0.7 * len(right)) - 1]),
        "ok_acc": 100 * float(right[answered].mean()) if answered.any() else None,
        **{
            f"{verdict}_share": 100 * float((verdicts == verdict).mean())
            for verdict in ("ok", "uncertain", "unfamiliar")
        },
    }
