"""Scores with intervals from resampling patients. These are pure functions."""

import warnings
from dataclasses import dataclass, fields
from typing import Self

import numpy as np
from numpy.typing import NDArray

from fedslide.common.metrics import Floats, Integers, Labels, abstention_measures
from fedslide.common.records import Record

RESAMPLES, RESAMPLES_AT_ONCE = 1000, 100


@dataclass(frozen=True)
class Cases:
    """Answered slides, row by row."""

    patient: Labels
    task: Labels
    site: Labels
    truth: Integers
    answer: Integers
    sureness: Floats
    verdict: Labels
    within_task: Floats  # [slides, classes], log-probabilities among the classes of the slide's own task

    def where(self, rows: NDArray[np.bool_]) -> Self:
        return type(self)(*(getattr(self, field.name)[rows] for field in fields(self)))

    @property
    def right(self) -> NDArray[np.bool_]:
        return np.asarray(self.truth == self.answer)


class Score(Record):
    value: float
    interval: tuple[float, float]


class Scores(Record):
    slides: int
    patients: int
    acc: Score
    bacc: Score
    auc: Score | None
    """None unless some task has two classes here."""
    abstention: dict[str, float | None]


def measure(cases: Cases, seed: int) -> Scores:
    patients, owner = np.unique(cases.patient, return_inverse=True)
    rng, evenly = np.random.default_rng(seed), np.full(len(patients), 1 / len(patients))
    draws = (rng.multinomial(len(patients), evenly, RESAMPLES_AT_ONCE) for _ in range(RESAMPLES // RESAMPLES_AT_ONCE))
    with warnings.catch_warnings(action="ignore", category=RuntimeWarning):  # A resample may lack a class.
        values = weighted_scores(cases, np.ones((1, len(owner))))[:, 0]
        resampled = np.concatenate([weighted_scores(cases, times[:, owner].astype(float)) for times in draws], 1)
        intervals = np.nanquantile(resampled, [0.025, 0.975], axis=1).T
    acc, bacc, auc = (
        None if np.isnan(value) else Score(value=value, interval=tuple(interval))
        for value, interval in zip(values, intervals, strict=True)
    )
    assert acc and bacc
    abstention = abstention_measures(cases.sureness, cases.right, cases.verdict)
    return Scores(slides=len(owner), patients=len(patients), acc=acc, bacc=bacc, auc=auc, abstention=abstention)


def weighted_scores(cases: Cases, weights: Floats) -> Floats:
    """`[3, resamples]`: ACC, bACC and AUC, with each slide counted `weights [resamples, slides]` times."""
    recalls, aucs = [], []
    for label in np.unique(cases.truth):
        own = cases.truth == label
        recalls.append(weights[:, own] @ cases.right[own] / weights[:, own].sum(1))
        rivals = np.flatnonzero((cases.task == cases.task[own][0]) & ~own)
        rivals = rivals[cases.within_task[rivals, label].argsort()]
        passed = np.pad(weights[:, rivals].cumsum(1), ((0, 0), (1, 0)))
        below, at_most = (
            np.searchsorted(cases.within_task[rivals, label], cases.within_task[own, label], side)
            for side in ("left", "right")
        )
        beaten = (weights[:, own] * (passed[:, below] + passed[:, at_most])).sum(1) / 2
        aucs.append(beaten / weights[:, own].sum(1) / passed[:, -1])
    return np.stack([100 * weights @ cases.right / weights.sum(1), 100 * np.nanmean(recalls, 0), np.nanmean(aucs, 0)])
