"""How the two sides name and describe a batch."""

from typing import Annotated, Any, NamedTuple

from pydantic import Field, PositiveInt, ValidationInfo, model_validator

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
    """What a site holds its sums to where it has chosen no noise. Only the site can set it."""

    min_patients: PositiveInt = 5
    patients_per_direction: PositiveInt = 14
    """Of a batch's scatter."""

    @model_validator(mode="before")
    @classmethod
    def _from_format_1(cls, fields: Any, info: ValidationInfo) -> Any:
        """It stored two more options. In a user's file they are errors."""
        is_stored = info.mode == "json" and isinstance(fields, dict)
        return {k: v for k, v in fields.items() if k not in ("sketch_scatter", "mean_noise")} if is_stored else fields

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
            f"at least {self.min_patients} patients in any sum, and "
            f"{self.patients_per_direction} for each direction of scatter"
        )


class Offer(Record):
    """A batch as a site announces it."""

    number: PositiveInt
    identity: str = Field(default="", max_length=64)
    """Random, so that a restored folder cannot pass a new batch off under an old number. Empty in format 1."""
    task: str
    patients: dict[str, Annotated[int, Field(gt=0, le=limits.BATCH_PATIENTS)]] = Field(max_length=limits.CLASSES)
    """Training patients, by label. Empty for a batch that is only for sums under noise."""
    spec: FeatureSpec
    policy: Policy | None = None
    """None under noise, and for a batch from before sites stated it."""
