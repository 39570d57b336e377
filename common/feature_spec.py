"""What must match for two bags' features to be comparable."""

from pydantic import Field

from fedslide.common.records import Record


class Origin(Record):
    """How features were made. Other tools' bags have at most a declared encoder."""

    encoder: str | None = None
    weights_hash: str | None = None
    input_size: int | None = None
    mpp: float | None = None
    tiling: str | None = None
    stain: str | None = None

    def mismatch(self, expected: "Origin") -> str | None:
        """How these features differ from the expected ones, or None if they are comparable."""
        ours, theirs = dict(self), dict(expected)
        # A bag without patches is valid anywhere: it skips the patch branch.
        names = [name for name in ours if name in theirs and (name != "patches" or (ours[name] and theirs[name]))]
        faults = [name for name in names if ours[name] != theirs[name]]
        if "encoder" in faults:  # The rest follows from it.
            faults = ["encoder"]
        return (
            "; ".join(f"{n.replace('_', ' ')} {_show(ours[n])} where {_show(theirs[n])} is expected" for n in faults)
            or None
        )


class FeatureSpec(Origin):
    width: int = Field(gt=0)
    patches: int = Field(default=0, ge=0)
    """Patches to a region, or 0 for bags of regions alone."""


def _show(value: object) -> str:
    return "undeclared" if value is None else str(value)
