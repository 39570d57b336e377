"""A site's plain records. They hold no tensors, so that reading them is quick."""

from collections.abc import Iterable

from fedslide.client.cohorts.slide import Slide, grouped, patients_of
from fedslide.common.daemon.identity import Fingerprint
from fedslide.common.encoders.feature_spec import FeatureSpec
from fedslide.common.privacy.accountant import DEFAULT_EPSILON, Epsilon
from fedslide.common.storage.records import Record
from fedslide.common.sums.batches import Offer, Policy


class Profile(Policy):
    name: str
    seed: int = 0
    epsilon: Epsilon | None = DEFAULT_EPSILON
    """Each patient's budget for life. With None, sums may leave without noise."""
    pinned: tuple[Fingerprint, ...] = ()
    """The fingerprints of the peers whose noise this site counts on. With none, it counts on all."""
    revision: int = 0
    """How often the operator has changed it."""


class Pool(Record):
    """Waiting slides of one kind of features. Their task and labels are as the operator spelled them."""

    task: str
    spec: FeatureSpec
    slides: tuple[Slide, ...]
    passed_over: frozenset[str] = frozenset()
    """Under noise, the bags that a batch was formed without. They cause no offer, which would tell of their labels."""


class LabelsRead(Record):
    """A task's labels when its last batch was formed. Under noise any change brings another, even if empty."""

    task: str
    spec: FeatureSpec
    labels: dict[str, str] | None
    """None once a batch has been undone."""


class Waiting(Record):
    """The slides that are in no batch yet."""

    pools: tuple[Pool, ...] = ()


class Batch(Record):
    """It never changes. Without noise, its counts leave the site at once."""

    number: int
    identity: str = ""
    task: str
    spec: FeatureSpec
    training: tuple[Slide, ...]
    validation: tuple[Slide, ...]
    policy: Policy | None = None
    """As it stood when the batch was formed. None for a batch from before that was recorded."""
    private: bool = False
    """Formed under noise, with no regard to `min_patients`. So nothing about it ever leaves without noise."""

    @property
    def slides(self) -> tuple[Slide, ...]:
        return *self.training, *self.validation

    def cells(self) -> list["Cell"]:
        return [cell_of(slides) for slides in grouped(self.training, "label").values()]

    def counts(self) -> dict[str, int]:
        return {label: len(patients_of(slides)) for label, slides in grouped(self.training, "label").items()}

    def offer(self, private: bool = False) -> Offer:
        if private or self.private:  # One patient's bag could decide whether the batch has patches.
            return Offer(
                number=self.number,
                identity=self.identity,
                task=self.task,
                patients={},
                spec=self.spec.replace(patches=0),
            )
        return Offer(
            number=self.number,
            identity=self.identity,
            task=self.task,
            patients=self.counts(),
            spec=self.spec,
            policy=self.policy,
        )


class Seal(Record):
    """From this release on, a network trains on the batch only through the replay buffer."""

    batch: int
    release: int
    buffered: bool = True
    """False under noise, where there is no replay buffer."""


class Group(Record):
    """Validation patients who are only ever scored together."""

    task: str | None
    batches: frozenset[int]
    slides: tuple[Slide, ...]


class TakenBack(Record):
    """A batch that the operator has withdrawn. It is remembered because its sums have left the site."""

    batch: Batch


Cell = frozenset[tuple[str, str]]
"""The patients, each with a label, that are only ever summed together: a class of a batch, or a validation group."""


def cell_of(slides: Iterable[Slide]) -> Cell:
    return frozenset((slide.patient, slide.label) for slide in slides)


class SentCell(Record):
    members: Cell


class Notices(Record):
    """What the coordinator last said of this site's batches."""

    texts: tuple[str, ...] = ()


class SetAside(Record):
    """Slides that can join no batch, and serve at home alone: without noise, those of patients who are in one."""

    slides: tuple[Slide, ...]


class Progress(Record):
    """How far the site has come, for `status`."""

    heard: float = 0
    release: int = 0
    stage: int = 0
    round: int = 0
    batches: tuple[int, ...] = ()
    """This site's batches in that stage."""
    digest: str = ""
    """The coordinator's, of that release."""
    told_taken_back: int = 0
    """How many taken-back batches the last announcement named."""


class Peers(Record):
    """The other sites in the newest masked sum."""

    names: dict[str, str] = {}
    """By fingerprint."""


class Trouble(Record):
    """The newest problem of one of the daemon's processes, for `status`."""

    text: str


class PrivateRelease(Record):
    """Marks a release that holds only noised sums."""


class Lost(Record):
    """A batch that the coordinator has, and that this folder lost when it was restored from an older copy."""

    batch: Batch
    """Without its slides."""
    slides: int
    held_back: frozenset[str] = frozenset()
    """The bags of it that have been added again, and that wait for the rest."""
