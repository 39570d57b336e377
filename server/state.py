"""The coordinator's plain records. They hold no tensors, so that reading them is quick."""

from fedslide.common.batches import BatchName, Offer
from fedslide.common.encoders.table import DEFAULT_TEXT_ENCODER
from fedslide.common.feature_spec import FeatureSpec
from fedslide.common.records import Record
from fedslide.common.settings import Settings


class Federation(Record):
    method: str
    settings: Settings
    seed: int = 0
    text_encoder: str = DEFAULT_TEXT_ENCODER
    synthetic: bool = False
    spec: FeatureSpec | None = None
    """Fixed by the first batch."""


class Member(Record):
    """An admitted site. Its name comes from here, never from its messages."""

    name: str
    node_id: int


class Contribution(Record):
    """A batch that a stage has taken."""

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


class TaskScore(Record):
    patients: int
    accuracy: float


class ReleaseNote(Record):
    number: int
    batches: tuple[Contribution, ...]
    """All that the release holds, in order of site and number."""
    scores: dict[str, TaskScore | None]
    """By task; None where no site has enough validation patients."""
