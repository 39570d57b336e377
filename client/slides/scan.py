"""An open slide, read in microns."""

import logging
import math
from collections.abc import Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import NamedTuple, Self

import cv2
import numpy as np
import openslide
import tifffile

from fedslide.client.slides.levels import Level, OpenSlideHandle, OpenSlideLevel, Pixels, StoredTiles
from fedslide.common.encoders.tilings import check_mpp, is_plausible_mpp
from fedslide.common.runtime import limits
from fedslide.common.runtime.errors import InputError

MICRONS_PER_UNIT = {"centimeter": 1e4, "inch": 25400.0}
# A level that is this much coarser than wanted still serves, so that 0.504 um/px does not fall to the level below.
COARSER_ALLOWED = 1.05
logging.getLogger("tifffile").setLevel(logging.CRITICAL)


class Box(NamedTuple):
    """In level-0 pixels."""

    x: float
    y: float
    width: float
    height: float


class Scan:
    def __init__(self, path: Path, mpp: float | None = None, stored_tiles: bool = True) -> None:
        self.path = path
        self._closing = ExitStack()
        try:
            handle = OpenSlideHandle(path)
        except (openslide.OpenSlideError, OSError) as error:
            raise InputError(
                f"{path} cannot be opened as a slide ({error}). It may be truncated, or not a tiled slide format "
                "that OpenSlide reads: copy or export it again."
            ) from None
        slide = handle.slide
        if max(slide.dimensions) > limits.SLIDE_SIDE:
            raise InputError(f"{path} is over the limit of {limits.SLIDE_SIDE:,} pixels a side. Export it in parts.")
        self.mpp = (check_mpp(mpp, path),) * 2 if mpp is not None else _stated_mpp(slide.properties, path)
        """Microns to a level-0 pixel, across and down."""
        whole = dict(zip(Box._fields, (0, 0, *slide.dimensions), strict=True))
        self.bounds = Box(
            *(float(slide.properties.get(f"openslide.bounds-{name}", whole[name])) for name in Box._fields)
        )
        is_tiff = slide.properties.get("openslide.vendor") in ("aperio", "generic-tiff")
        pages = self._tiff_pages() if stored_tiles and is_tiff else {}
        self.levels: list[Level] = []
        mends_tiles, has_gaps = slide.properties.get("openslide.vendor") == "aperio", False
        for index, size in enumerate(slide.level_dimensions):
            page = pages.get(size)
            # Some Aperio tiles are missing, and spoil those above them. OpenSlide draws both from a finer level.
            has_gaps |= mends_tiles and page is not None and 0 in page.databytecounts
            if page is not None and not (index and has_gaps) and (reductions := StoredTiles.reductions(page)):
                for factor in reductions:
                    tiles = StoredTiles(self._descriptor, page, slide.level_downsamples[index], factor)
                    self._closing.callback(tiles.forget)
                    self.levels.append(tiles)
            else:
                self.levels.append(OpenSlideLevel(handle, index))

    def _tiff_pages(self) -> dict[tuple[int, int], tifffile.TiffPage]:
        try:
            tiff = self._closing.enter_context(tifffile.TiffFile(self.path))
            pages = [page.aspage() for page in tiff.pages]
        except (tifffile.TiffFileError, ValueError):
            return {}
        if any(
            np.add(page.dataoffsets, page.databytecounts).max() > tiff.filehandle.size
            for page in pages
            if page.is_tiled
        ):
            self.close()
            raise InputError(f"{self.path} is truncated: its tiles run past the end of the file. Copy it again.")
        self._descriptor = tiff.filehandle.fileno()
        # Of two pages of one size, OpenSlide takes the first.
        return {(page.imagewidth, page.imagelength): page for page in reversed(pages) if page.is_tiled}

    def level_for(self, downsample: float) -> Level:
        """The level that is least work, and not coarser than wanted. Of equals, the one that is stored at that size."""
        fine_enough = [
            level for level in self.levels if level.downsample <= downsample * COARSER_ALLOWED
        ] or self.levels[:1]
        return max(reversed(fine_enough), key=lambda level: round(math.log2(level.downsample), 1))

    def read(self, box: Box, width: int, height: int) -> Pixels:
        """A box of the slide as `[height, width, 3]` RGB. Colours are as stored: an ICC profile is not applied."""
        level = self.level_for(min(box.width / width, box.height / height))
        x, y, across, down = (round(value / level.downsample) for value in box)
        pixels = level.read(x, y, max(across, 1), max(down, 1))
        if (across, down) == (width, height):
            return pixels
        # Averaging over areas avoids aliasing, but near the same size it only blurs.
        method = cv2.INTER_AREA if across > 1.2 * width else cv2.INTER_LINEAR
        return np.asarray(cv2.resize(pixels, (width, height), interpolation=method), np.uint8)

    def close(self) -> None:
        self._closing.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def _stated_mpp(properties: Mapping[str, str], path: Path) -> tuple[float, float]:
    """From the resolution alone. The objective's power is only nominal."""
    found = []
    for axis in "xy":
        dots = float(properties.get(f"tiff.{axis.upper()}Resolution", 0))
        from_tiff = MICRONS_PER_UNIT.get(properties.get("tiff.ResolutionUnit", ""), 0) / dots if dots else 0
        found.append(float(properties.get(f"openslide.mpp-{axis}", from_tiff)))
    across, down = found[0] or found[1], found[1] or found[0]
    if not (is_plausible_mpp(across) and is_plausible_mpp(down)):
        stated = f"an implausible resolution of {across:.4g} x {down:.4g} um/px" if across else "no resolution"
        raise InputError(
            f"{path} states {stated}. Give its microns per pixel with --mpp, or in the table's mpp column."
        )
    return across, down
