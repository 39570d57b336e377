"""How the two sides name and describe a batch."""

from typing import Annotated, NamedTuple

from pydantic import Field, PositiveInt

from fedslide.common.encoders.feature_spec import FeatureSpec
from fedslide.common.runtime import limits
from fedslide.common.storage.records import Record

PATIENTS_FOR_ANY_DIRECTION = 20


class BatchName(NamedTuple):
    site: str
    number: int

    def __str__(self) -> str:
        return f"{self.site}/{self.number}"


class Policy(Record):
    """What a site holds its messages to. Only the site can set it."""

    min_patients: PositiveInt = 5
    patients_per_direction: PositiveInt = 14
    """Of a batch's scatter."""
    sketch_scatter: bool = True
    """Send directions of the sketches' scatter too, which say most about patients and do most for accuracy."""
    mean_noise: float = Field(default=0, ge=0, le=10)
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
        scatter = f"{self.patients_per_direction} patients for each direction of scatter"
        sketches = "" if self.sketch_scatter else ", and none of the sketches'"
        noise = f"noise of {self.mean_noise:g}" if self.mean_noise else "no noise"
        return f"at least {self.min_patients} patients in any sum; {scatter}{sketches}; {noise} on means"


class Offer(Record):
    """A batch as a site announces it."""

    number: PositiveInt
    task: str
    patients: dict[str, Annotated[int, Field(gt=0, le=limits.BATCH_PATIENTS)]] = Field(
        min_length=1, max_length=limits.CLASSES
    )
    """Training patients, by label."""
    spec: FeatureSpec
    policy: Policy | None = None
    """None for a batch from before sites stated it."""
