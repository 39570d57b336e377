"""Reading a chunk of a slide's regions. It imports no PyTorch, so that a process of its own starts quickly."""

from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import cv2
import numpy as np
from numpy.typing import NDArray

from fedslide.client.slides.levels import WHITE, Pixels, UnreadableError
from fedslide.client.slides.macenko import Macenko
from fedslide.client.slides.scan import Box, Scan


class Cutting(NamedTuple):
    box: Box
    side: int
    painted_out: NDArray[np.uint8] | None
    """At the thumbnail's scale: any pen ink or black background."""

    def read(self, scan: Scan) -> Pixels:
        pixels = scan.read(self.box, self.side, self.side)
        if self.painted_out is not None:
            pixels[cv2.resize(self.painted_out, (self.side, self.side)) > 127] = WHITE
        return pixels


class Order(NamedTuple):
    """All that another process needs, to read some regions."""

    path: Path
    mpp: float | None
    job: str
    """Unique, since the file may change between two jobs."""
    cuttings: list[Cutting]
    normalise: Macenko | None

    def pixels(self, scan: Scan) -> Iterator[Pixels | None]:
        """None for a region that is damaged."""
        for cutting in self.cuttings:
            try:
                pixels = cutting.read(scan)
            except UnreadableError:
                yield None
            else:
                yield self.normalise(pixels) if self.normalise else pixels
