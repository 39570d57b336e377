"""Where regions are read: in the calling thread or, to keep up with a GPU, in processes that share no lock."""

import os
from pathlib import Path
from queue import SimpleQueue
from typing import BinaryIO

import cv2
import numpy as np
from joblib.externals.loky import ProcessPoolExecutor

from fedslide.client.slides.levels import Pixels
from fedslide.client.slides.regions import Order
from fedslide.client.slides.scan import Scan
from fedslide.common.runtime.errors import InputError

# An idle reader ends itself, so that none outlives a command that was killed.
IDLE_SECONDS = 120


class Readers:
    def __init__(self, count: int) -> None:
        """`read` is called from so many threads."""
        self.count = count

    def read(self, order: Order, scan: Scan, out: Pixels) -> list[bool]:
        """Which regions could be read. Those fill `out` from its start."""
        places, readable = iter(out), []
        for pixels in order.pixels(scan):
            readable.append(pixels is not None)
            if pixels is not None:
                next(places)[:] = pixels
        return readable


class ReaderProcesses(Readers):
    """Pixels come back through files in memory. A pipe is too slow, and a container's /dev/shm too small."""

    def __init__(self, count: int) -> None:
        super().__init__(count)
        self._pool = ProcessPoolExecutor(count, timeout=IDLE_SECONDS, initializer=_start)
        self._pool.submit(os.getpid)  # They start while the encoder loads.
        self._files = SimpleQueue[BinaryIO]()
        for _ in range(count):
            self._files.put(os.fdopen(os.memfd_create("regions"), "r+b"))

    def read(self, order: Order, scan: Scan, out: Pixels) -> list[bool]:
        file = self._files.get()
        try:
            path = Path(f"/proc/{os.getpid()}/fd/{file.fileno()}")
            readable: list[bool] = self._pool.submit(_read_to, path, order).result()
            os.preadv(file.fileno(), [out[: sum(readable)].data], 0)
            return readable
        finally:
            self._files.put(file)


_open: dict[str, Scan] = {}


def _start() -> None:
    cv2.setNumThreads(1)


def _read_to(path: Path, order: Order) -> list[bool]:
    if order.job not in _open:
        while _open:
            _open.popitem()[1].close()
        try:
            _open[order.job] = Scan(order.path, order.mpp)
        except InputError:  # It has gone or changed since its tissue was found.
            return [False] * len(order.cuttings)
    readable = []
    with path.open("r+b") as file:
        for pixels in order.pixels(_open[order.job]):
            readable.append(pixels is not None)
            if pixels is not None:
                file.write(np.ascontiguousarray(pixels).data)
    return readable
