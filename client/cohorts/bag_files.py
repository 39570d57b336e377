"""Reading a bag's file, ours or another tool's, and refusing one that would poison a model."""

import math
from pathlib import Path

import h5py
import numpy as np
import torch
from numpy.typing import NDArray

from fedslide.common import limits
from fedslide.common.bags import Bag, scale_rows
from fedslide.common.errors import InputError
from fedslide.common.feature_spec import FeatureSpec, Origin

Array = NDArray[np.generic]


class EmptyBagError(InputError):
    pass


def read_bag(path: Path, declared: str | None = None) -> tuple[Bag, FeatureSpec]:
    """`declared` names the encoder of a bag that does not say how it was made."""
    try:
        regions, patches, origin = READERS.get(path.suffix.lower(), _read_hdf5)(path)
    except InputError:
        raise
    except Exception as error:  # Each format fails in its own ways.
        cause = (
            error.strerror if isinstance(error, PermissionError) else "It may be cut short, or hold more than numbers"
        )
        raise InputError(f"{path} is not a readable bag. {cause}: copy or extract it again.") from None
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
    shape = {"width": regions.shape[1], "patches": 0 if patches is None else patches.shape[1]}
    return bag, FeatureSpec(**{**dict(origin or Origin.declared(declared)), **shape})


def _read_hdf5(path: Path) -> tuple[Array, Array | None, Origin | None]:
    with h5py.File(path, "r", locking=False) as file:
        features = file.get("features", file.get("feats"))  # The latter is STAMP's.
        if features is None:
            raise InputError(f"{path} has no dataset called features. It holds: {', '.join(file) or 'nothing'}.")
        patches, spec = file.get("patch_features"), file.attrs.get("feature_spec")
        for dataset in (features, patches):
            _check_size(path, getattr(dataset, "shape", ()))
        origin = FeatureSpec.from_bytes(spec.encode()) if spec else None
        return np.asarray(features[()]), None if patches is None else np.asarray(patches[()]), origin


def _read_torch(path: Path) -> tuple[Array, None, None]:
    _check_size(path, (1, path.stat().st_size // 8, 1))
    # weights_only refuses every pickled object but tensors and plain containers.
    rows = torch.load(path, map_location="cpu", weights_only=True)
    _check_size(path, rows.shape)
    return rows.detach().float().numpy(), None, None


def _read_numpy(path: Path) -> tuple[Array, None, None]:
    rows = np.load(path, mmap_mode="r", allow_pickle=False)
    _check_size(path, rows.shape)
    return np.array(rows), None, None


def _check_size(path: Path, shape: tuple[int, ...]) -> None:
    """Before the values are read, since a small file can declare a huge array."""
    if shape and (
        shape[0] > limits.BAG_ROWS or shape[-1] > limits.FEATURE_WIDTH or math.prod(shape) > limits.BAG_NUMBERS
    ):
        raise InputError(
            f"{path} is over the limits on a bag: {limits.BAG_ROWS:,} rows, {limits.FEATURE_WIDTH:,} features to a row "
            f"and {limits.BAG_NUMBERS:,} numbers. Check that rows are regions, or extract it with larger ones."
        )


READERS = {".pt": _read_torch, ".npy": _read_numpy}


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
