"""Reading a bag's file, and refusing one that would poison a model."""

import math
from pathlib import Path

import h5py
import numpy as np
import torch
from numpy.typing import NDArray

from fedslide.common.bags import Bag, scale_rows
from fedslide.common.errors import InputError
from fedslide.common.feature_spec import FeatureSpec

BAG_SUFFIXES = (".h5", ".hdf5")
Array = NDArray[np.generic]


class EmptyBagError(InputError):
    pass


def read_bag(path: Path) -> tuple[Bag, FeatureSpec]:
    regions, patches = _read_hdf5(path)
    if regions.ndim == 1:
        regions = regions[None]
    if regions.ndim != 2:
        raise InputError(f"{path}: features has shape {regions.shape}, not [regions, width]. Extract it again.")
    if not regions.size:
        raise EmptyBagError(f"{path} has no regions. Check that the slide shows tissue, or leave it out.")
    if patches is not None:
        count = patches.shape[1] if patches.ndim == 3 else 0
        if not count or patches.shape[::2] != regions.shape or math.isqrt(count) ** 2 != count:
            raise InputError(
                f"{path}: patch_features has shape {patches.shape}, not [{len(regions)}, k*k, {regions.shape[1]}]. "
                "Extract it again."
            )
    bag = Bag(_scaled(regions, path), None if patches is None else _scaled(patches, path))
    return bag, FeatureSpec(width=regions.shape[1], patches=0 if patches is None else patches.shape[1])


def _read_hdf5(path: Path) -> tuple[Array, Array | None]:
    try:
        with h5py.File(path, "r", locking=False) as file:
            if "features" not in file:
                raise InputError(f"{path} has no dataset called features. It holds: {', '.join(file) or 'nothing'}.")
            patches = file.get("patch_features")
            return np.asarray(file["features"][()]), None if patches is None else np.asarray(patches[()])
    except (OSError, TypeError):
        raise InputError(f"{path} is not a readable HDF5 bag. It may be cut short: copy or extract it again.") from None


def _scaled(rows: Array, path: Path) -> torch.Tensor:
    if rows.dtype.kind not in "fiu":
        raise InputError(f"{path} holds {rows.dtype} values, not numbers. Extract it again.")
    tensor = torch.from_numpy(rows.astype(np.float32, copy=False))
    # A row's length is finite only if all its values are.
    lengths = tensor.norm(dim=-1)
    if not lengths.isfinite().all():
        raise InputError(f"{path} has NaN or infinite features. Extract it again, or leave the slide out.")
    if not lengths.any():
        raise InputError(f"{path} has only zeros for features. Extract it again, or leave the slide out.")
    return scale_rows(tensor)
