"""A site's plain records. They hold no tensors, so that reading them is quick."""

from collections.abc import Iterable

from fedslide.client.cohorts.slide import Slide, grouped, patients_of
from fedslide.common.encoders.feature_spec import FeatureSpec
from fedslide.common.storage.records import Record
from fedslide.common.sums.batches import Offer, Policy


class Profile(Policy):
    name: str
    seed: int = 0


class Pool(Record):
    """Waiting slides of one kind of features. Their task and labels are as the operator spelled them."""

    task: str
    spec: FeatureSpec
    slides: tuple[Slide, ...]


class Waiting(Record):
    """The slides that are in no batch yet."""

    pools: tuple[Pool, ...] = ()


class Batch(Record):
    """It never changes, because its counts leave the site at once."""

    number: int
    task: str
    spec: FeatureSpec
    training: tuple[Slide, ...]
    validation: tuple[Slide, ...]
    policy: Policy | None = None
    """As it stood when the batch was formed. None for a batch from before that was recorded."""

    def cells(self) -> list["Cell"]:
        return [cell_of(slides) for slides in grouped(self.training, "label").values()]

    def offer(self) -> Offer:
        patients = {label: len(patients_of(slides)) for label, slides in grouped(self.training, "label").items()}
        return Offer(number=self.number, task=self.task, patients=patients, spec=self.spec, policy=self.policy)


class Seal(Record):
    """From this release on, the batch's training bags are read only through the replay buffer."""

    batch: int
    release: int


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
    """New slides of patients who are already in a batch, and batched slides under new ids. They are never used."""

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
