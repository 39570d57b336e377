"""What must match for two bags' features to be comparable."""

from pydantic import Field

from fedslide.common.runtime import limits
from fedslide.common.storage.records import Record


class Origin(Record):
    """How features were made. Other tools' bags have at most a declared encoder."""

    encoder: str | None = None
    weights_hash: str | None = None
    input_size: int | None = None
    mpp: float | None = None
    tiling: str | None = None
    stain: str | None = None

    @classmethod
    def declared(cls, name: str | None) -> "Origin":
        """For another tool's bags. Letter case and stray spaces do not make two encoders."""
        return Origin(encoder=(name or "").strip().lower() or None)

    def mismatch(self, expected: "Origin") -> str | None:
        """How these features differ from the expected ones, or None if they are comparable."""
        ours, theirs = dict(self), dict(expected)
        ignored = set(ours) - set(theirs)
        if not (ours.get("patches") and theirs.get("patches")):  # A bag without patches skips the patch branch.
            ignored.add("patches")
        if expected.weights_hash is None:  # A federation's first batch has yet to fix it.
            ignored.add("weights_hash")
        if (
            len({str(spec.get("maker")).partition(" ")[0] for spec in (ours, theirs)}) > 1
        ):  # Tools differ in their names.
            ignored.add("maker")
        faults = [name for name in ours if name not in ignored and ours[name] != theirs[name]]
        if "encoder" in faults:  # The rest follows from it.
            faults = ["encoder"]
        return (
            "; ".join(f"{n.replace('_', ' ')} {_show(ours[n])} where {_show(theirs[n])} is expected" for n in faults)
            or None
        )


class FeatureSpec(Origin):
    width: int = Field(gt=0, le=limits.FEATURE_WIDTH)
    patches: int = Field(default=0, ge=0, le=limits.BAG_ROWS)
    """Patches to a region, or 0 for bags of regions alone."""
    maker: str | None = Field(default=None, max_length=100)
    """Another tool and its name for the encoder, where its files say, as in `TRIDENT uni_v2`."""


def _show(value: object) -> str:
    return "undeclared" if value is None else str(value)
