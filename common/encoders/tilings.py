"""How slides are cut up, in microns."""

from dataclasses import dataclass

from fedslide.common.runtime.errors import InputError

FINEST_MPP, COARSEST_MPP = 0.05, 5.0


@dataclass(frozen=True)
class Tiling:
    pixels: int
    """A region's side."""
    stride: int
    patches_across: int
    mpp: float = 1.0
    encodes_regions: bool = True
    """If not, a region's features are the mean of its patches', so that the encoder sees one scale only."""


TILINGS = {
    "regions": Tiling(pixels=1024, stride=1024, patches_across=4),  # ADaFGrad's
    "overlap": Tiling(pixels=512, stride=256, patches_across=0),  # SCDA's
    **{f"20x-{side}": Tiling(4 * side, 4 * side, 4, mpp=0.5, encodes_regions=False) for side in (224, 256, 512)},
}


def is_plausible_mpp(mpp: float) -> bool:
    return FINEST_MPP <= mpp <= COARSEST_MPP


def check_mpp(mpp: float, source: object) -> float:
    if not is_plausible_mpp(mpp):
        raise InputError(
            f"{source}: {mpp:g} is not a scanner's microns per pixel, which lie between {FINEST_MPP} and "
            f"{COARSEST_MPP:g}. A 40x scan has about 0.25, and a 20x scan about 0.5."
        )
    return mpp
