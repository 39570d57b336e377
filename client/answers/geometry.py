"""Where a bag's regions lie on their slide, as fedslide, CLAM, TRIDENT and STAMP each record it."""

from dataclasses import dataclass
from pathlib import Path

import h5py
import numpy as np
from numpy.typing import NDArray

from fedslide.client.cohorts.bag_files import OPENERS, features_in
from fedslide.common.storage.hdf5 import open_hdf5

# STAMP 1 counted 224 units to a tile of 256 microns, and did not say so.
OLD_STAMP_UNITS, OLD_STAMP_MICRONS = 224, 256


@dataclass(frozen=True)
class Geometry:
    corners: NDArray[np.float64]  # [N, 2], x and y
    side: float
    in_microns: bool
    """Otherwise in level-0 pixels."""
    origin: tuple[float, float] = (0, 0)
    """The corner of the slide's stated bounds, to which QuPath crops it."""

    def in_pixels(self, mpp: float) -> "Geometry":
        return Geometry(self.corners / mpp, self.side / mpp, False) if self.in_microns else self


def read_geometry(bag: Path) -> Geometry | None:
    """None unless there is a finite position for each region. The bag has been read before."""
    if bag.suffix.lower() in OPENERS:
        return None
    with open_hdf5(bag) as file:
        if not isinstance(coords := file.get("coords"), h5py.Dataset) or coords.dtype.kind not in "fiu":
            return None
        features = features_in(file)
        if features is None or features.ndim < 2 or coords.size != 2 * features.shape[-2] or coords.shape[-1] != 2:
            return None
        corners, in_microns = (
            coords[()].astype(float).reshape(-1, 2),
            "tile_size_um" in file.attrs or file.attrs.get("unit") == "um",
        )
        left, top = file.attrs.get("slide_origin", (0, 0))
        size = file.attrs.get("tile_size_um", file.attrs.get("tile_size"))
        stated, is_stamps = size if in_microns else coords.attrs.get("patch_size_level0"), "feats" in file
    if not np.isfinite(corners).all():
        return None
    side = float(stated) if isinstance(stated, np.number) and 0 < float(stated) < np.inf else _spacing(corners)
    if is_stamps and not in_microns and side and round(side) == OLD_STAMP_UNITS:
        return Geometry(corners * OLD_STAMP_MICRONS / OLD_STAMP_UNITS, OLD_STAMP_MICRONS, True)
    return Geometry(corners, side, in_microns, (float(left), float(top))) if side else None


def _spacing(corners: NDArray[np.float64]) -> float | None:
    """The commonest step along a row or a column. CLAM records no size, and starts a grid at each piece of tissue."""
    steps = []
    for along, across in (corners.T, corners.T[::-1]):
        order = np.lexsort((along, across))
        steps += np.diff(along[order])[np.diff(across[order]) == 0].tolist()
    sizes, counts = np.unique([step for step in steps if step > 0], return_counts=True)
    return float(sizes[counts.argmax()]) if len(sizes) else None
