"""The coordinator's plain records. They hold no tensors, so that reading them is quick."""

from statistics import median_high

from pydantic import Field, NonNegativeFloat, PositiveFloat

from fedslide.common.encoders.feature_spec import FeatureSpec, Origin
from fedslide.common.encoders.table import DEFAULT_TEXT_ENCODER
from fedslide.common.exchange.joining import Catalogue
from fedslide.common.privacy.accountant import GREATEST_EPSILON, Promise
from fedslide.common.settings import Settings
from fedslide.common.storage.records import Record
from fedslide.common.storage.store import Store
from fedslide.common.sums.batches import BatchName, Offer
from fedslide.common.tasks.task import ClassName, Task


class Federation(Record):
    method: str
    settings: Settings
    seed: int = 0
    text_encoder: str = DEFAULT_TEXT_ENCODER
    synthetic: bool = False
    gated: bool = True
    """A candidate that is clearly worse on an old task is held back."""
    origin: Origin | None = None
    """What batches' features must be made with. A simulation has checked its cohort beforehand."""
    spec: FeatureSpec | None = None
    """Fixed by the first batch."""


class Timing(Record):
    gather_seconds: NonNegativeFloat = 20
    """How long the first waiting batch waits for others."""
    patience_seconds: PositiveFloat = 600
    """How long a stage waits for a site that has gone or that fails, before it goes on without it."""
    quorum: float = Field(default=0.5, ge=0, le=1)
    """The share of the sites with batches that a stage needs."""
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


class Descendant(Record):
    number: int
    base: int | None = None
    """The release that it builds on, if not the one before. 0 is none."""

    @property
    def parent(self) -> int:
        return self.number - 1 if self.base is None else self.base


class Stage(Descendant):
    """Stored before its first round, and numbered like the release that it ends in."""

    batches: tuple[Contribution, ...]
    sites: tuple[str, ...]
    """Those that train and score: the batches' sites, and the other connected ones with earlier batches."""
    relearns: bool = False
    """Its batches were released before, along with one that has been withdrawn."""
    dropped: tuple[BatchName, ...] = ()
    """Batches that reached the weights before their site was lost."""
    epsilons: dict[str, float | None] | None = None
    """Each site's budget, in a stage under noise."""
    classes: tuple[ClassName, ...] = ()
    """Under noise: all those of its batches' tasks, since nobody may know which of them have patients."""

    @property
    def epsilon(self) -> float:
        """What its noise is set for. A site with a smaller budget clips harder."""
        return median_high([value for value in (self.epsilons or {}).values() if value] or [GREATEST_EPSILON])


class UsualDistance(Record):
    """How far a batch's patients were from their task's Gaussians in its own stage, relative to what those expected."""

    value: float
    release: int


class TaskScore(Record):
    patients: int
    accuracy: float


class ReleaseNote(Descendant):
    batches: tuple[Contribution, ...]
    """All that the release holds, in order of site and number."""
    scores: dict[str, TaskScore | None]
    """By task; None where no site has enough validation patients."""
    dropped: tuple[BatchName, ...] = ()
    """Batches that it does not hold, but that reached its weights."""
    remark: str = ""
    privacy: Promise | None = None

    @property
    def reached_by(self) -> set[BatchName]:
        return {*self.dropped, *(batch.name for batch in self.batches)}


class Withdrawn(Record):
    batch: BatchName
    erased: bool = True
    """The model is rebuilt without it. If not, it reached only noised totals, and is merely never used again."""
    starts_over: bool = False
    """Its site is to offer the slides again, without noise."""


class Hold(Record):
    """A batch, or a whole site, that stays out of every stage until the consortium lead says otherwise."""

    site: str
    batch: int | None
    task: str = ""
    reason: str

    @property
    def name(self) -> str:
        return self.site if self.batch is None else str(BatchName(self.site, self.batch))


class Vouched(Record):
    """The consortium lead has looked into a batch that was held for its statistics or its noised scores."""


class Presence(Record):
    """The sites that are waited for, because they have answered and have not been given up since."""

    sites: frozenset[str] = frozenset()


class Waiting(Record):
    site: str
    task: str
    reason: str


class Activity(Record):
    """What the running coordinator is doing, for `status`."""

    connected: tuple[str, ...] = ()
    round: int = 0
    """The current stage's finished rounds."""
    rounds: int | None = None
    """All that it will have, where the settings do not say."""
    warning: str = ""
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
