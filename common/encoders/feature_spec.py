"""What must match for two bags' features to be comparable."""

import re
from typing import Literal, Self

from pydantic import Field

from fedslide.common.runtime import limits
from fedslide.common.storage.records import Record

# Two bags are compared on these only if both state them. A bag without patches skips the patch branch.
OPTIONAL, UNSTATED = ("patches", "maker", "rows", "magnification", "tile_size", "revision"), (None, 0)
# TRIDENT's and STAMP's names for one encoder, without their punctuation.
SAME_ENCODER = {
    "univ1": "uni",
    "univ2": "uni2",
    "uni2h": "uni2",
    "conchv1": "conch",
    "conchv15": "conch15",
    "provgigapath": "gigapath",
}


def encoder_named_in(maker: str) -> str:
    name = re.sub(r"^mahmood|[\W_]", "", maker.partition(" ")[2].lower())
    return SAME_ENCODER.get(name, name)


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
        ignored |= {name for name in OPTIONAL if ours.get(name) in UNSTATED or theirs.get(name) in UNSTATED}
        ignored.add("revision")  # The weights' hash decides.
        if expected.weights_hash is None:  # A federation's first batch has yet to fix it.
            ignored.add("weights_hash")
        if "maker" not in ignored and encoder_named_in(ours["maker"]) == encoder_named_in(theirs["maker"]):
            ignored.add("maker")
        faults = [name for name in ours if name not in ignored and ours[name] != theirs[name]]
        if "encoder" in faults:  # The rest follows from it.
            faults = ["encoder"]
        return (
            "; ".join(
                f"{n.replace('_', ' ')} {_show(n, ours[n])} where {_show(n, theirs[n])} is expected" for n in faults
            )
            or None
        )


class FeatureSpec(Origin):
    width: int = Field(gt=0, le=limits.FEATURE_WIDTH)
    patches: int = Field(default=0, ge=0, le=limits.BAG_ROWS)
    """Patches to a region, or 0 for bags of regions alone."""
    maker: str | None = Field(default=None, max_length=100)
    """Another tool and its name for the encoder, where its files say, as in `TRIDENT uni_v2`."""
    rows: Literal["for tiles", "for whole slides"] | None = None
    magnification: float | None = Field(default=None, gt=0)
    tile_size: int | None = Field(default=None, gt=0)
    """Those two are another tool's. The size is in pixels, at that magnification."""
    revision: str | None = Field(default=None, pattern="^[0-9a-f]{40}$")
    """Of the encoder's repository on the hub."""

    def completed_by(self, other: "FeatureSpec") -> Self:
        """With all that the other states and this does not."""
        return self.replace(**{name: getattr(other, name) for name in OPTIONAL if getattr(self, name) in UNSTATED})


def _show(name: str, value: object) -> str:
    return "undeclared" if value is None else f"{value:g}x" if name == "magnification" else str(value)
