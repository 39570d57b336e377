"""Scores with intervals from resampling patients. These are pure functions."""

import warnings
from dataclasses import dataclass, fields
from typing import Self

import numpy as np
from numpy.typing import NDArray

from fedslide.common.questions.protocol import Question
from fedslide.common.questions.scores import Floats, Integers, Labels, abstention_measures
from fedslide.common.storage.records import Record

RESAMPLES, RESAMPLES_AT_ONCE = 1000, 100


@dataclass(frozen=True)
class Cases:
    """Answered slides, row by row."""

    patient: Labels
    task: Labels
    site: Labels
    truth: Integers
    verdict: Labels
    log_probabilities: Floats  # [slides, classes]

    def where(self, rows: NDArray[np.bool_]) -> Self:
        return type(self)(*(getattr(self, field.name)[rows] for field in fields(self)))

    @property
    def answer(self) -> Integers:
        return np.asarray(self.log_probabilities.argmax(1))

    @property
    def sureness(self) -> Floats:
        return np.asarray(np.exp(self.log_probabilities.max(1)))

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


def measure(cases: Cases, question: Question, seed: int) -> Scores:
    patients, owner = np.unique(cases.patient, return_inverse=True)
    rng, evenly = np.random.default_rng(seed), np.full(len(patients), 1 / len(patients))
    draws = (rng.multinomial(len(patients), evenly, RESAMPLES_AT_ONCE) for _ in range(RESAMPLES // RESAMPLES_AT_ONCE))

    def scores(weights: Floats) -> Floats:
        return np.stack(list(question.scores(cases.log_probabilities, cases.truth, weights).values()))

    with warnings.catch_warnings(action="ignore", category=RuntimeWarning):  # A resample may lack a class.
        values = scores(np.ones((1, len(owner))))[:, 0]
        resampled = np.concatenate([scores(times[:, owner].astype(float)) for times in draws], 1)
        intervals = np.nanquantile(resampled, [0.025, 0.975], axis=1).T
    acc, bacc, auc = (
        None if np.isnan(value) else Score(value=value, interval=tuple(interval))
        for value, interval in zip(values, intervals, strict=True)
    )
    assert acc and bacc
    abstention = abstention_measures(cases.sureness, cases.right, cases.verdict)
    return Scores(slides=len(owner), patients=len(patients), acc=acc, bacc=bacc, auc=auc, abstention=abstention)
