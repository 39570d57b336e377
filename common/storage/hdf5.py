"""Opening an HDF5 file to read, whoever else has it open."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

import h5py


@contextmanager
def open_hdf5(path: Path) -> Iterator[h5py.File]:
    """Locks fail on some network file systems, so none is taken.

    HDF5 refuses that for a file which this process has open with a lock, as a notebook may, unless given a stream.
    """
    with ExitStack() as closing:
        try:
            file = h5py.File(path, "r", locking=False)
        except OSError:
            file = h5py.File(closing.enter_context(path.open("rb")), "r")
        yield closing.enter_context(file)
