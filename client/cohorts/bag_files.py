"""Reading a bag's file, ours or another tool's, and refusing one that would poison a model."""

import hashlib
import math
import zipfile
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import h5py
import numpy as np
import torch
from numpy.typing import NDArray

from fedslide.client.cohorts.other_tools import stated_in
from fedslide.common.bags import Bag, scale_rows
from fedslide.common.encoders.feature_spec import FeatureSpec, Origin
from fedslide.common.runtime import limits
from fedslide.common.runtime.errors import InputError
from fedslide.common.storage.hdf5 import open_hdf5

Array = NDArray[np.generic]
Choose = Callable[[int], NDArray[np.int64]]
"""Given a bag's length, the rows that are wanted."""

# TRIDENT pickles a NumPy array. These build arrays of floats, and nothing else.
_REBUILD: Any = np.zeros(0).__reduce__()[0]
NUMPY_PICKLES = [
    *(_REBUILD, (_REBUILD, "numpy.core.multiarray._reconstruct"), np.ndarray, np.dtype),
    *(type(np.dtype(kind)) for kind in ("f2", "f4", "f8")),
]


class EmptyBagError(InputError):
    pass


class BagFile(NamedTuple):
    bag: Bag
    spec: FeatureSpec

    @property
    def digest(self) -> str:
        """The same for a copy under any name. An even sample of the rows is enough to tell."""
        rows = self.bag.regions
        return hashlib.sha256(rows[:: len(rows) // 64 + 1].contiguous().numpy().data).hexdigest()[:24]


class _Stored(NamedTuple):
    """Arrays that are still on the disk."""

    regions: Any
    patches: Any = None
    origin: Origin | None = None
    stated: Mapping[str, object] = {}


def read_bag(path: Path, declared: str | None = None) -> BagFile:
    """`declared` names the encoder of a bag that does not say how it was made."""
    with _opened(path) as stored:
        regions, patches = _values(stored.regions), None if stored.patches is None else _values(stored.patches)
    rows = _kind_of_rows(regions.shape)
    regions = regions.reshape(_shape(regions.shape))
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
    return BagFile(
        bag, FeatureSpec(**{**dict(stored.origin or Origin.declared(declared)), **shape, "rows": rows, **stored.stated})
    )


def _shape(stored: tuple[int, ...]) -> tuple[int, ...]:
    """A slide embedding is one row, and a batch of one bag is that bag."""
    return (1, *stored) if len(stored) == 1 else stored[1:] if len(stored) == 3 and stored[0] == 1 else stored


def _kind_of_rows(stored: tuple[int, ...]) -> str | None:
    """One row could be a slide embedding, or the only tile of a small piece."""
    return "for whole slides" if len(stored) == 1 else "for tiles" if math.prod(stored[:-1]) > 1 else None


def count_regions(path: Path) -> int:
    with _opened(path) as stored:
        return _shape(stored.regions.shape)[0]


def read_rows(path: Path, choose: Choose) -> Bag:
    """Some rows of a long bag that `read_bag` has passed, without reading the rest."""
    with _opened(path) as stored:
        if stored.regions.ndim != 2:
            return (bag := read_bag(path).bag).select(choose(len(bag)))
        rows, places = np.unique(choose(len(stored.regions)), return_inverse=True)  # HDF5 wants them in order.
        regions, patches = (None if array is None else array[rows][places] for array in stored[:2])
    assert regions is not None
    return Bag(_scaled(regions, path, whole=False), None if patches is None else _scaled(patches, path, whole=False))


def _values(array: Any) -> Array:
    return np.asarray(array[()]) if isinstance(array, h5py.Dataset) else np.array(array)


@contextmanager
def _opened(path: Path) -> Iterator[_Stored]:
    try:
        with OPENERS.get(path.suffix.lower(), _open_hdf5)(path) as stored:
            for array in stored[:2]:
                _check_size(path, _shape(getattr(array, "shape", ())))
            yield stored
    except InputError:
        raise
    except Exception as error:  # Each format fails in its own ways.
        cause = (
            error.strerror if isinstance(error, PermissionError) else "It may be cut short, or hold more than numbers"
        )
        raise InputError(f"{path} is not a readable bag. {cause}: copy or extract it again.") from None


def features_in(file: h5py.File) -> h5py.Dataset | None:
    return _dataset(file, "features", "feats")  # The latter is STAMP's.


def _dataset(file: h5py.File, *names: str) -> h5py.Dataset | None:
    """h5py's own `get` is several times slower for a name that is absent."""
    found = (file.get(name) for name in names if name in file)
    return next((dataset for dataset in found if isinstance(dataset, h5py.Dataset)), None)


@contextmanager
def _open_hdf5(path: Path) -> Iterator[_Stored]:
    with open_hdf5(path) as file:
        if (features := features_in(file)) is None:
            raise InputError(
                f"{path} has no dataset called features. It holds: {', '.join(file) or 'nothing'}. "
                "Give the files of features, not those of coordinates."
            )
        origin, stated = None, {"revision": file.attrs.get("revision")}
        if file.attrs.get("feature_spec"):
            origin = FeatureSpec.from_bytes(file.attrs["feature_spec"].encode())
        else:
            stated = stated_in(file, features, _dataset(file, "coords"))
        yield _Stored(features, _dataset(file, "patch_features"), origin, stated)


@contextmanager
def _open_torch(path: Path) -> Iterator[_Stored]:
    _check_size(path, (1, path.stat().st_size // 8, 1))
    # weights_only refuses every pickled object but tensors, plain containers and those named here.
    with torch.serialization.safe_globals(NUMPY_PICKLES):
        rows = torch.load(path, map_location="cpu", weights_only=True, mmap=zipfile.is_zipfile(path))
    _check_size(path, rows.shape)
    yield _Stored(rows if isinstance(rows, np.ndarray) else rows.detach().float().numpy())


@contextmanager
def _open_numpy(path: Path) -> Iterator[_Stored]:
    yield _Stored(np.load(path, mmap_mode="r", allow_pickle=False))


OPENERS = {".pt": _open_torch, ".npy": _open_numpy}


def _check_size(path: Path, shape: tuple[int, ...]) -> None:
    """Before the values are read, since a small file can declare a huge array."""
    if shape and (
        shape[0] > limits.BAG_ROWS or shape[-1] > limits.FEATURE_WIDTH or math.prod(shape) > limits.BAG_NUMBERS
    ):
        raise InputError(
            f"{path} is over the limits on a bag: {limits.BAG_ROWS:,} rows, {limits.FEATURE_WIDTH:,} features to a row "
            f"and {limits.BAG_NUMBERS:,} numbers. Check that rows are regions, or extract it with larger ones."
        )


def _scaled(rows: Array, path: Path, whole: bool = True) -> torch.Tensor:
    if rows.dtype.kind not in "fiu":
        raise InputError(f"{path} holds {rows.dtype} values, not numbers. Extract it again.")
    tensor = torch.from_numpy(rows.astype(np.float32, copy=False))
    # A row's length is finite only if all its values are.
    lengths = tensor.norm(dim=-1)
    if not lengths.isfinite().all():
        raise InputError(f"{path} has NaN or infinite features. Extract it again, or leave the slide out.")
    if whole and not lengths.any():
        raise InputError(f"{path} has only zeros for features. Extract it again, or leave the slide out.")
    return scale_rows(tensor, lengths[..., None], out=tensor)
