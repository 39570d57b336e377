"""What must match for two bags' features to be comparable."""

from pydantic import Field

from fedslide.common.records import Record


class FeatureSpec(Record):
    width: int = Field(gt=0)
    patches: int = Field(default=0, ge=0)
    """Patches to a region, or 0 for bags of regions alone."""
    encoder: str | None = None
    """None for another tool's bags whose origin nobody has declared."""
    weights_hash: str | None = None
    mpp: float | None = None
    tiling: str | None = None
    stain: str | None = None

    def mismatch(self, expected: "FeatureSpec") -> str | None:
        """How these features differ from the expected ones, or None if they are comparable."""
        # A bag without patches is valid anywhere: it skips the patch branch.
        ignored = () if self.patches and expected.patches else ("patches",)
        faults = [
            f"{name.replace('_', ' ')} {_show(found)} where {_show(getattr(expected, name))} is expected"
            for name, found in self
            if name not in ignored and found != getattr(expected, name)
        ]
        return "; ".join(faults) or None


def _show(value: object) -> str:
    return "undeclared" if value is None else str(value)
