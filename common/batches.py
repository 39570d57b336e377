"""How the two sides name and describe a batch."""

from typing import Annotated, NamedTuple

from pydantic import Field, PositiveInt

from fedslide.common.feature_spec import FeatureSpec
from fedslide.common.records import Record

MOST_PATIENTS = 1_000_000
PATIENTS_FOR_ANY_DIRECTION = 20


class BatchName(NamedTuple):
    site: str
    number: int

    def __str__(self) -> str:
        return f"{self.site}/{self.number}"


class Policy(Record):
    """What a site holds its messages to. Only the site can set it."""

    min_patients: PositiveInt = 5
    patients_per_direction: PositiveInt = 20
    """Of a batch's scatter."""
    mean_noise: float = Field(default=0.5, ge=0, le=10)
    """The noise on a class mean, as a multiple of the mean's own standard error."""

    @property
    def policy(self) -> "Policy":
        """These fields alone, of a record that has more."""
        return Policy(**{name: getattr(self, name) for name in Policy.model_fields})

    def directions(self, patients: int, of_regions: bool = False) -> int:
        """A patient's regions spread over many directions, so each of those says less about one patient."""
        each = max(1, self.patients_per_direction * (0.4 if of_regions else 1))
        return int(patients / each) if patients >= PATIENTS_FOR_ANY_DIRECTION else 0

    def __str__(self) -> str:
        return (
            f"at least {self.min_patients} patients in any sum; {self.patients_per_direction} patients for each "
            f"direction of the scatter; noise of {self.mean_noise:g} on means"
        )


class Offer(Record):
    """A batch as a site announces it."""

    number: PositiveInt
    task: str
    patients: dict[str, Annotated[int, Field(gt=0, le=MOST_PATIENTS)]] = Field(min_length=1)
    """Training patients, by label."""
    spec: FeatureSpec
    policy: Policy | None = None
    """None for a batch from before sites stated it."""
