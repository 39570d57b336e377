"""The coordinator's plain records. They hold no tensors, so that reading them is quick."""

from pydantic import NonNegativeFloat, PositiveFloat

from fedslide.common.batches import BatchName, Offer
from fedslide.common.encoders.table import DEFAULT_TEXT_ENCODER
from fedslide.common.feature_spec import FeatureSpec, Origin
from fedslide.common.joining import Catalogue
from fedslide.common.records import Record
from fedslide.common.settings import Settings
from fedslide.common.store import Store
from fedslide.common.tasks.task import Task


class Federation(Record):
    method: str
    settings: Settings
    seed: int = 0
    text_encoder: str = DEFAULT_TEXT_ENCODER
    synthetic: bool = False
    origin: Origin | None = None
    """What batches' features must be made with. A simulation has checked its cohort beforehand."""
    spec: FeatureSpec | None = None
    """Fixed by the first batch."""


class Timing(Record):
    gather_seconds: NonNegativeFloat = 20
    """How long the first waiting batch waits for others."""
    patience_seconds: PositiveFloat = 600
    """How long a stage waits for a site that has gone, before it starts over without it."""
    answer_seconds: PositiveFloat = 6 * 3600
    """The longest that a connected site may work on one request."""


class Member(Record):
    """An admitted site. Its name comes from here, never from its messages."""

    name: str
    public_key: str
    revoked: bool = False


class Contribution(Record):
    """A batch that a site has offered."""

    site: str
    offer: Offer

    @property
    def name(self) -> BatchName:
        return BatchName(self.site, self.offer.number)

    @property
    def patients(self) -> int:
        return sum(self.offer.patients.values())


class Stage(Record):
    """Stored before its first round, and numbered like the release that it ends in."""

    number: int
    batches: tuple[Contribution, ...]
    sites: tuple[str, ...]
    """Those that train and score: the batches' sites, and the other connected ones with earlier batches."""


class UsualDistance(Record):
    """How far a batch's patients were from their task's Gaussians in its own stage, relative to what those expected."""

    value: float


class TaskScore(Record):
    patients: int
    accuracy: float


class ReleaseNote(Record):
    number: int
    batches: tuple[Contribution, ...]
    """All that the release holds, in order of site and number."""
    scores: dict[str, TaskScore | None]
    """By task; None where no site has enough validation patients."""


class Waiting(Record):
    site: str
    task: str
    reason: str


class Activity(Record):
    """What the running coordinator is doing, for `status`."""

    connected: tuple[str, ...] = ()
    round: int = 0
    """The current stage's finished rounds."""
    awaited: tuple[str, ...] = ()
    waiting: tuple[Waiting, ...] = ()


def catalogue(store: Store) -> Catalogue:
    return Catalogue(tasks=tuple(store.all(Task)), spec=store.require(Federation).spec)


def open_stage(store: Store) -> Stage | None:
    return store.get(Stage, store.last(ReleaseNote) + 1)


def report(store: Store, **changes: object) -> None:
    before = store.get(Activity) or Activity()
    if (after := before.replace(**changes)) != before:
        store.put(after)
