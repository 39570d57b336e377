"""An open slide, read in microns."""

import logging
import math
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import NamedTuple, Self

import cv2
import numpy as np
import openslide
import tifffile

from fedslide.client.slides.levels import Level, OpenSlideHandle, OpenSlideLevel, Pixels, StoredTiles
from fedslide.client.slides.pyramid import (
    Ome,
    Size,
    check_whole,
    has_the_shape,
    is_decodable,
    is_photograph,
    read_ome,
    shows_the_same,
    size_of,
    tiled_pages,
)
from fedslide.common.encoders.tilings import TILINGS, Tiling, check_mpp, is_plausible_mpp
from fedslide.common.runtime import limits
from fedslide.common.runtime.errors import InputError

MICRONS_PER_UNIT = {"centimeter": 1e4, "inch": 25400.0}
# A level that is this much coarser than wanted still serves, so that 0.504 um/px does not fall to the level below.
COARSER_ALLOWED = 1.05
# Scanners' 20x runs from 0.4 to 0.62 um/px.
MOST_ENLARGED = 1.3
logging.getLogger("tifffile").setLevel(logging.CRITICAL)


class Box(NamedTuple):
    """In level-0 pixels."""

    x: float
    y: float
    width: float
    height: float


class Scan:
    def __init__(self, path: Path, mpp: float | None = None, stored_tiles: bool = True) -> None:
        self.path, self._closing = path, ExitStack()
        self.levels: list[Level] = []
        try:
            stated = self._open(stored_tiles)
            if max(self.bounds[2:]) > limits.SLIDE_SIDE:
                raise InputError(
                    f"{path} is over the limit of {limits.SLIDE_SIDE:,} pixels a side. Export it in parts."
                )
            self.mpp = (check_mpp(mpp, path),) * 2 if mpp is not None else _plausible(stated, path)
            """Microns to a level-0 pixel, across and down."""
        except BaseException:
            self.close()
            raise

    def _open(self, stored_tiles: bool) -> tuple[float, float]:
        """Gives the resolution that the file states."""
        tiff = ome = None
        with suppress(tifffile.TiffFileError, ValueError, OSError, IndexError, KeyError, SyntaxError, RuntimeError):
            tiff = self._closing.enter_context(tifffile.TiffFile(self.path))
            ome = read_ome(self.path, tiff) if tiff.is_ome else None
        if tiff and ome and StoredTiles.reductions(ome.levels[0]):
            return self._open_ome(tiff, ome)
        if tiff and ome and not ome.levels[0][0].keyframe.is_tiled:
            raise InputError(f"{self.path} is an OME-TIFF without tiles. Export it again, as a tiled pyramid.")
        try:
            handle = OpenSlideHandle(self.path)
        except (openslide.OpenSlideError, OSError) as error:
            raise InputError(
                f"{self.path} cannot be opened as a slide ({error}). It may be truncated, or not a tiled slide format "
                "that OpenSlide reads: copy or export it again."
            ) from None
        slide, vendor = handle.slide, handle.slide.properties.get("openslide.vendor")
        whole = dict(zip(Box._fields, (0, 0, *slide.dimensions), strict=True))
        self.bounds = Box(
            *(float(slide.properties.get(f"openslide.bounds-{name}", whole[name])) for name in Box._fields)
        )
        if tiff and vendor == "generic-tiff" and tiff.pages.first.photometric == tifffile.PHOTOMETRIC.MINISBLACK:
            raise InputError(f"{self.path} has grey pages, in which no stain shows. Export it as an RGB image.")
        pages: dict[Size, tifffile.TiffPage] = {}
        if tiff and stored_tiles and vendor in ("aperio", "generic-tiff"):
            with suppress(tifffile.TiffFileError, ValueError):
                # Of two pages of one size, OpenSlide takes the first.
                pages = {size_of(page): page for page in reversed(tiled_pages(tiff))}
            check_whole(self.path, list(pages.values()))
        known = {size: OpenSlideLevel(handle, index) for index, size in enumerate(slide.level_dimensions)}
        has_gaps, is_generic = False, vendor == "generic-tiff"
        more = [size for size, page in pages.items() if is_generic and page.is_subifd]
        finer = None
        for size in sorted({*known, *more}, reverse=True):
            page, fallback = pages.get(size), known.get(size)
            # Some Aperio tiles are missing, and spoil those above them. OpenSlide draws both from a finer level.
            has_gaps |= vendor == "aperio" and page is not None and 0 in page.databytecounts
            downsample = fallback.downsample if fallback else slide.dimensions[0] / size[0]
            found = self._stored([page], downsample) if page is not None and not (finer and has_gaps) else []
            if not (found := found or ([fallback] if fallback else [])):
                continue
            if finer and vendor in ("aperio", "generic-tiff") and not has_the_shape(size, slide.dimensions):
                continue
            if finer and page is not None and is_photograph(page):
                continue
            if not (finer and is_generic) or shows_the_same(found[0], size, finer):
                self.levels += found
                finer = found[0]
        return ome.mpp if ome and any(ome.mpp) else _stated_mpp(slide.properties)

    def _open_ome(self, tiff: tifffile.TiffFile, ome: Ome) -> tuple[float, float]:
        first = ome.levels[0][0]
        self.bounds = Box(0, 0, *size_of(first))
        for pages in ome.levels:
            if any(page.parent is not tiff for page in pages):
                raise InputError(f"{self.path} is one of several files of an image. Export it as one file.")
            check_whole(self.path, pages)
            self.levels += self._stored(pages, size_of(first)[0] / size_of(pages[0])[0], checked=False)
        across, down = first.get_resolution(tifffile.RESUNIT.MICROMETER)
        has_unit = first.resolutionunit != tifffile.RESUNIT.NONE and across and down
        return ome.mpp if any(ome.mpp) or not has_unit else (1 / across, 1 / down)

    def _stored(self, pages: Sequence[tifffile.TiffPage], downsample: float, checked: bool = True) -> list[Level]:
        descriptor = pages[0].parent.filehandle.fileno()
        found = [StoredTiles(descriptor, pages, downsample, factor) for factor in StoredTiles.reductions(pages)]
        for tiles in found:
            self._closing.callback(tiles.forget)
        return [*found] if found and (not checked or is_decodable(found[0], pages[0])) else []

    def check_serves(self, tiling: Tiling) -> None:
        if max(self.mpp) > MOST_ENLARGED * tiling.mpp:
            remedy = ", or use --tiling regions" if max(self.mpp) <= MOST_ENLARGED * TILINGS["regions"].mpp else ""
            raise InputError(
                f"{self.path} has {max(self.mpp):.3g} um/px at its finest, and the tiling needs {tiling.mpp:g} um/px. "
                f"Enlarging it would invent detail. Copy all of the slide's files, or scan it finer{remedy}."
            )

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


def _stated_mpp(properties: Mapping[str, str]) -> tuple[float, float]:
    """From the resolution alone. The objective's power is only nominal."""
    found = []
    for axis in "xy":
        dots = float(properties.get(f"tiff.{axis.upper()}Resolution", 0))
        from_tiff = MICRONS_PER_UNIT.get(properties.get("tiff.ResolutionUnit", ""), 0) / dots if dots else 0
        found.append(float(properties.get(f"openslide.mpp-{axis}", from_tiff)))
    return found[0], found[1]


def _plausible(found: tuple[float, float], path: Path) -> tuple[float, float]:
    across, down = found[0] or found[1], found[1] or found[0]
    if not (is_plausible_mpp(across) and is_plausible_mpp(down)):
        stated = f"an implausible resolution of {across:.4g} x {down:.4g} um/px" if across else "no resolution"
        raise InputError(
            f"{path} states {stated}. Give its microns per pixel with --mpp, or in the table's mpp column."
        )
    return across, down
