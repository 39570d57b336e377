"""What TRIDENT's and STAMP's files say of how their features were made."""

import math
import re
from collections.abc import Mapping

import h5py
import numpy as np

MICRONS_AT_1X, STAMP_TILE_SIZE = 10, 224


def stated_in(file: h5py.File, features: h5py.Dataset, coords: h5py.Dataset | None) -> dict[str, object]:
    """Fields of a feature spec. They leave the site, so nothing that could be a path is taken."""
    root, tiles = file.attrs, {} if coords is None else coords.attrs
    if "extractor" in root or "encoder" in root:
        # A slide encoder's file may name the extractor under it too. Some versions add a hash of STAMP's own code.
        name = re.sub(r"-[0-9a-f]{8}$", "", _text(root, "encoder") or _text(root, "extractor"))
        tool, size, microns = "STAMP", _number(root, "tile_size_px"), _number(root, "tile_size_um")
        magnification = microns and MICRONS_AT_1X * (size or STAMP_TILE_SIZE) / microns
    else:
        tool, name, magnification = "TRIDENT", _text(features.attrs, "encoder"), _number(tiles, "target_magnification")
        size = magnification and _number(tiles, "patch_size")
    name = name.rpartition("/")[2]
    found: dict[str, object] = {
        "maker": f"{tool} {name}" if re.fullmatch(r"[\w.+-]{1,64}", name) else None,
        "magnification": magnification and round(magnification, 2),
        "tile_size": size and math.ceil(size),
    }
    if kind := {"tile": "for tiles", "slide": "for whole slides", "patient": "for whole slides"}.get(
        _text(root, "feat_type")
    ):
        found["rows"] = kind
    elif coords is not None and features.ndim > 1 and math.prod(features.shape[:-1]) == 1:
        found["rows"] = "for tiles" if coords.size == 2 else "for whole slides"
    return found


def _text(attributes: Mapping[str, object], name: str) -> str:
    value = attributes[name] if name in attributes else ""  # noqa: SIM401 (h5py's own get is slow for an absent name)
    return value.decode(errors="replace") if isinstance(value, bytes) else str(value)


def _number(attributes: Mapping[str, object], name: str) -> float | None:
    value = attributes[name] if name in attributes else None  # noqa: SIM401
    return float(value) if isinstance(value, np.integer | np.floating) and 0.01 <= value < 1e6 else None
