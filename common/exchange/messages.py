"""Every request that a coordinator may make, every reply that a site may give, and their Flower form."""

from enum import IntEnum
from typing import Annotated, Any, ClassVar, TypeVar

from flwr.app import Array, ArrayRecord, Message, RecordDict
from pydantic import AfterValidator, Field, NonNegativeInt, PositiveInt
from safetensors import SafetensorError
from torch import Tensor

from fedslide.common.exchange.joining import Catalogue
from fedslide.common.model import Model
from fedslide.common.networks.classifier import Architecture
from fedslide.common.privacy.accountant import Epsilon
from fedslide.common.privacy.masks import Peer, SignedKey
from fedslide.common.runtime import limits
from fedslide.common.runtime.errors import NotInstalledError
from fedslide.common.settings import Settings
from fedslide.common.storage.records import Record
from fedslide.common.storage.tensor_records import WITH_KIND, TensorRecord, one_of
from fedslide.common.sums.batches import BatchName, Offer
from fedslide.common.sums.population import Population
from fedslide.common.sums.protocol import AnySum, Over, Subtotal, Sum
from fedslide.common.sums.statistics import BatchStatistics
from fedslide.common.sums.table import SUMS
from fedslide.common.tasks.task import ClassName, Text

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
    UNUSABLE = 102
    TAKEN_BACK = 103
    NEEDS_NOISE = 104
    STALE_KEY = 105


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
    newest: NonNegativeInt | None = None
    """The coordinator's newest release. A site holds a later one only if the coordinator was restored from a copy."""
    notices: tuple[Annotated[str, Field(max_length=1000)], ...] = Field(default=(), max_length=limits.OFFERS)
    """For this site's operator: what of theirs is held, and why."""
    known: dict[int, str] = {}
    """The identity of each of this site's batches that the coordinator has taken, by number."""
    start_over: tuple[int, ...] = ()
    """Batches whose slides are to be offered again with their counts, now that no site asks for noise."""


class Announcement(Reply):
    release: str
    """The digest that came with the site's newest release."""
    offers: tuple[Offer, ...] = Field(max_length=limits.OFFERS)
    taken_back: tuple[PositiveInt, ...] = Field(max_length=limits.OFFERS)
    unknown_tasks: tuple[Text, ...] = Field(max_length=limits.OFFERS)
    """Tasks that the site has slides for, and that the coordinator has not defined."""
    epsilon: Epsilon | None = None


class TrainingPlan(Request):
    """All that stays the same through a stage's rounds."""

    message_type, stored_as = "train.plan", "Brief"
    stage: PositiveInt
    lineage: tuple[int, ...] = ()
    """The releases that the stage's first weights descend from."""
    method: str
    settings: Settings
    seed: int
    architecture: Architecture
    classes: tuple[ClassName, ...]
    patients: tuple[PositiveInt, ...]
    batches: tuple[int, ...] = ()
    """The receiving site's batches in this stage."""
    sites: PositiveInt
    """How many train."""
    prototypes: Tensor | None = None
    population: Population | None = None

    @property
    def text_width(self) -> int:
        return 0 if self.prototypes is None else self.prototypes.shape[1]


class KeyQuery(Request):
    message_type = "query.key"


class Key(Reply):
    signed: SignedKey


class Noise(Record):
    """What makes a request private. A site keeps to its patients' budgets whatever this says."""

    stage: PositiveInt
    round: NonNegativeInt = 0
    """Those two are for the site's status."""
    deviation: float = Field(ge=1e-6, le=1e9)
    """On each entry of the total, at least."""
    fractions: tuple[Annotated[float, Field(ge=0, le=1)], ...]
    """For each batch, the most that a patient is to spend of what they have left."""
    classes: tuple[ClassName, ...] = Field(min_length=1, max_length=limits.CLASSES)
    peers: tuple[Peer, ...] = Field(max_length=limits.OFFERS)
    """The sites in the sum, with the receiving one."""


class Collect(Request):
    """The one request for anything that is computed from patients."""

    message_type = "query.collect"
    sums: tuple[Annotated[AnySum[Any], one_of(SUMS, "sum"), WITH_KIND], ...] = Field(min_length=1, max_length=16)
    batches: tuple[BatchName, ...]
    """Whose training patients are summed over. Without noise, validation patients are the candidate's batches'."""
    candidate: SharedModel | None = None
    against: NonNegativeInt = 0
    """The release to compare the candidate with, or 0."""
    noise: Noise | None = None

    @property
    def shape(self) -> tuple[int, ...]:
        """Of the total under noise, where there is one bounded sum. One by class has a row for each."""
        (wanted,) = self.sums
        if not (self.noise and isinstance(wanted, Sum)):
            raise ValueError("its sum bounds no patient's part")
        return (len(self.noise.classes), *wanted.shape) if wanted.over == Over.CLASS else wanted.shape


class Subtotals(Reply):
    of_sums: tuple[tuple[Subtotal | BatchStatistics, ...], ...]


class Masked(Reply):
    """A site's part of a total, with its noise and under its masks."""

    words: Tensor
    """64-bit, wrapping, in units of `GRID` times the noise's deviation."""
    noise_share: float = Field(gt=0, le=1)


class Release(Request):
    message_type = "train.release"
    model: SharedModel
    digest: str
    lineage: tuple[int, ...]
    """This release, and those that it descends from."""
    settings: Settings
    seed: int


def pack(record: Record) -> RecordDict:
    """One array for the whole record: over the network each array costs its own requests."""
    data = record.to_bytes()
    _check_size(len(data))
    return RecordDict({"record": ArrayRecord({"bytes": Array("uint8", (len(data),), "safetensors", data)})})


def payload(content: RecordDict) -> bytes:
    return content.array_records["record"]["bytes"].data


def unpack(message: Message, kind: type[R]) -> R:
    """Raises ValueError for anything but a whole record of that kind."""
    try:
        _check_size(len(data := payload(message.content)))
        return kind.from_bytes(data)
    except TooLargeError:
        raise
    except NotInstalledError as error:
        raise ValueError(str(error).partition(".")[0].lower()) from None
    except (ValueError, KeyError, TypeError, RecursionError, SafetensorError):
        raise ValueError("it is malformed") from None


class UnusableError(Exception):
    """A request that a site will not work on."""


class TooLargeError(ValueError):
    pass


def _check_size(size: int) -> None:
    if size > limits.MESSAGE_BYTES:
        raise TooLargeError(f"it is over the limit of {limits.MESSAGE_BYTES >> 20} MB for a message")
