"""How the two sides name and describe a batch."""

from typing import Annotated, NamedTuple

from pydantic import Field, PositiveInt

from fedslide.common.feature_spec import FeatureSpec
from fedslide.common.records import Record

MOST_PATIENTS = 1_000_000


class BatchName(NamedTuple):
    site: str
    number: int

    def __str__(self) -> str:
        return f"{self.site}/{self.number}"


class Policy(Record):
    """What a site holds its messages to. Only the site can set it."""

    min_patients: PositiveInt

    def __str__(self) -> str:
        return f"no sum over fewer than {self.min_patients} patients"


class Offer(Record):
    """A batch as a site announces it."""

    number: PositiveInt
    task: str
    patients: dict[str, Annotated[int, Field(gt=0, le=MOST_PATIENTS)]] = Field(min_length=1)
    """Training patients, by label."""
    spec: FeatureSpec
    policy: Policy | None = None
    """None for a batch from before sites stated it."""
