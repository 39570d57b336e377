"""Every request that a coordinator may make, every reply that a site may give, and their Flower form."""

from enum import IntEnum
from typing import Annotated, ClassVar, TypeVar

import numpy as np
from flwr.app import Array, ArrayRecord, Message, RecordDict
from pydantic import AfterValidator, NonNegativeInt, PositiveInt
from torch import Tensor

from fedslide.common.batches import Offer
from fedslide.common.classifier import Architecture
from fedslide.common.joining import Catalogue
from fedslide.common.model import Model
from fedslide.common.records import Record
from fedslide.common.settings import Settings
from fedslide.common.statistics import BatchStatistics, Scatter
from fedslide.common.tasks.task import ClassName
from fedslide.common.tensor_records import TensorRecord

R = TypeVar("R", bound=Record)


def _not_local(model: Model) -> Model:
    if model.local:
        raise ValueError("an adapted model is never sent")
    return model


SharedModel = Annotated[Model, AfterValidator(_not_local)]


class Fault(IntEnum):
    """All that a site says about a request that it did not answer. Flower's own codes are below 100."""

    SITE = 100
    POLICY = 101


class Request(TensorRecord):
    message_type: ClassVar[str]


class Reply(TensorRecord):
    pass


class Done(Reply):
    pass


class Poll(Request):
    """Tells a site the tasks, and asks what it has to offer."""

    message_type = "query.poll"
    catalogue: Catalogue


class Announcement(Reply):
    release: NonNegativeInt
    """The newest release that the site holds."""
    offers: tuple[Offer, ...]
    unknown_tasks: tuple[str, ...]
    """Tasks that the site has slides for, and that the coordinator has not defined."""


class Describe(Request):
    message_type = "query.describe"
    batches: tuple[int, ...]
    sketch_matrix: Tensor


class Description(Reply):
    statistics: tuple[BatchStatistics, ...]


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


class Brief(Request):
    """All that stays the same through a stage's rounds."""

    message_type = "train.brief"
    stage: PositiveInt
    method: str
    settings: Settings
    seed: int
    architecture: Architecture
    classes: tuple[ClassName, ...]
    patients: tuple[PositiveInt, ...]
    batches: tuple[int, ...]
    """The receiving site's batches in this stage."""
    sites: PositiveInt
    """How many train."""
    prototypes: Tensor | None
    population: Population | None

    @property
    def text_width(self) -> int:
        return 0 if self.prototypes is None else self.prototypes.shape[1]


class Round(Request):
    message_type = "train.round"
    stage: PositiveInt
    round: PositiveInt
    weights: Tensor


class Update(Reply):
    change: Tensor


class Candidate(Request):
    message_type = "evaluate.candidate"
    model: SharedModel
    references_for: tuple[int, ...]
    """The site's batches whose bags are about to be sealed."""


class GroupScore(TensorRecord):
    """Sums over one fixed group of validation patients, for each point of the fusion grid."""

    task: str | None
    """None for a group that mixes tasks."""
    patients: PositiveInt
    brier: Tensor
    correct: Tensor


class Assessment(Reply):
    scores: tuple[GroupScore, ...]
    references: tuple[Tensor, ...]
    """For each batch asked about, the `[classes, width]` mean unit embeddings."""
    usual_distances: tuple[float, ...]
    """For each of those too, its patients' mean distance from their task. Empty for a model without shapes."""


class Survey(Request):
    """The candidate again, with its fusion fitted."""

    message_type = "evaluate.survey"
    model: SharedModel


class GroupTally(TensorRecord):
    """Histograms over one fixed group of validation patients."""

    task: str | None
    patients: PositiveInt
    answers: Tensor  # by the answer's probability
    right_answers: Tensor
    distances: Tensor  # by the distance from the nearest task; zeros for a model without shapes


class Tallies(Reply):
    groups: tuple[GroupTally, ...]


class Release(Request):
    message_type = "train.release"
    model: SharedModel
    settings: Settings
    seed: int


def pack(record: Record) -> RecordDict:
    """One array for the whole record: over the network each array costs its own requests."""
    return RecordDict({"record": ArrayRecord({"bytes": Array(np.frombuffer(record.to_bytes(), np.uint8))})})


def unpack(message: Message, kind: type[R]) -> R:
    return kind.from_bytes(message.content.array_records["record"]["bytes"].numpy().tobytes())
