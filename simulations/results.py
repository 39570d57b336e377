"""What a simulation found: the contents of results.json."""

import statistics
from collections.abc import Sequence
from typing import NamedTuple, Self

from fedslide.client.extraction.bag_folder import Outcome
from fedslide.common.encoders.feature_spec import FeatureSpec
from fedslide.common.release.abstention import Thresholds
from fedslide.common.release.fusion import Fusion
from fedslide.common.settings import Settings
from fedslide.common.storage.records import Record

Metrics = dict[str, float | None]


class Prediction(NamedTuple):
    slide_id: str
    task: str
    label: str
    predicted_task: str
    predicted_label: str
    probability: float
    patient_id: str
    site: str
    status: str
    home_task: str
    """The answer of the home model at the slide's own site, or of the release where that site has none."""
    home_label: str
    home_probability: float

    @property
    def is_right(self) -> bool:
        return (self.task, self.label) == (self.predicted_task, self.predicted_label)

    @property
    def is_right_at_home(self) -> bool:
        return (self.task, self.label) == (self.home_task, self.home_label)


class WithheldClass(Record):
    site: str
    task: str
    label: str
    slides: int
    reason: str


class FoldResult(Record):
    fold: int
    metrics: Metrics
    heads: dict[str, Metrics]
    """The same metrics for each head alone."""
    home: Metrics | None
    """Of the sites' home models, each on its own slides. None where there are none."""
    epsilon_spent: float | None
    """The most that any one patient has spent. None without noise."""
    warnings: tuple[str, ...]
    accuracy_by_stage: tuple[dict[str, float], ...]
    """After each stage, the class-incremental accuracy of each task that has arrived."""
    fusion: Fusion | None
    """None where each site has its own model."""
    thresholds: Thresholds | None
    calibrated: bool
    withheld: tuple[WithheldClass, ...]
    held: dict[str, str]
    """The sites and batches that the coordinator set aside or held back, with its reasons."""
    seconds: float
    peak_megabytes: float | None
    peak_gpu_megabytes: float | None
    bytes_from_sites: int
    bytes_to_sites: int


class MethodResult(Record):
    settings: Settings
    epsilon: float | None
    metrics: Metrics
    """The mean over folds."""
    spread: Metrics
    """The standard deviation over folds."""
    heads: dict[str, Metrics]
    home: Metrics | None
    folds: tuple[FoldResult, ...]

    @classmethod
    def of(cls, settings: Settings, epsilon: float | None, folds: Sequence[FoldResult]) -> Self:
        homes = [fold.home for fold in folds if fold.home]
        own = _by_metric([fold.metrics for fold in folds])
        return cls(
            settings=settings,
            epsilon=epsilon,
            home=_means(_by_metric(homes)) if homes else None,
            metrics=_means(own),
            spread={name: statistics.stdev(values) if len(values) > 1 else None for name, values in own.items()},
            heads={head: _means(_by_metric([fold.heads[head] for fold in folds])) for head in folds[0].heads},
            folds=tuple(folds),
        )


def _by_metric(folds: Sequence[Metrics]) -> dict[str, list[float]]:
    return {name: [value for fold in folds if (value := fold[name]) is not None] for name in folds[0]}


def _means(by_metric: dict[str, list[float]]) -> Metrics:
    return {name: statistics.fmean(values) if values else None for name, values in by_metric.items()}


class Results(Record):
    scenario: str
    data: str
    """`synthetic` for a generated cohort, and otherwise the name of the cohort's folder."""
    synthetic: bool
    scored_on: str
    seed: int
    version: str
    spec: FeatureSpec
    tasks: dict[str, tuple[str, ...]]
    sites: tuple[str, ...]
    slides: int
    patients: int
    left_out: tuple[Outcome, ...]
    """Slides that were empty, or could not be extracted."""
    unlabelled: int
    """Rows that were left out for lack of a label."""
    methods: dict[str, MethodResult]
    not_run: dict[str, str]
    """Why a group's members were left out."""
    provenance: dict[str, str]
    """The command, the versions, the device, and digests of the code and the cohort."""
