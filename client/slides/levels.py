"""Two ways to read one level of a pyramid: decoding its stored tiles, which is fast, and OpenSlide, which reads all."""

import math
import os
import threading
from collections.abc import Sequence
from functools import lru_cache
from pathlib import Path
from typing import Protocol

import imagecodecs
import numpy as np
import openslide
import simplejpeg
import tifffile
from numpy.typing import NDArray
from PIL import Image

from fedslide.client.slides.colour_spaces import as_tagged

Pixels = NDArray[np.uint8]
WHITE = 255
TILE_CACHE_BYTES = 48 << 20
JPEG = 7
JPEG_2000 = (33005, 34712)
LOSSLESS = (1, 5, 8, 32946, 50000)
# Aperio's 33003 is YCbCr, and is left to OpenSlide. Bio-Formats writes RGB under the same number.
OME_JPEG_2000 = (33003, 33004)


class UnreadableError(Exception):
    """A damaged part of a slide."""


class Level(Protocol):
    reader: str
    downsample: float
    grain: int
    """How finely, in pixels, it is worth reading around damage."""

    def read(self, x: int, y: int, width: int, height: int) -> Pixels:
        """RGB pixels, in this level's own coordinates. What was not scanned is white."""


class OpenSlideHandle:
    """One error spoils an OpenSlide handle for good, and for all threads. This one opens the slide again."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self.slide = openslide.OpenSlide(path)
        self._retrying = threading.Lock()

    def read(self, location: tuple[int, int], level: int, size: tuple[int, int]) -> Image.Image:
        try:
            return self.slide.read_region(location, level, size)
        except openslide.OpenSlideError:
            pass
        # The damage may have been in another thread's region, so try once more on a handle that nobody shares yet.
        with self._retrying:
            try:
                fresh = openslide.OpenSlide(self._path)
                image = fresh.read_region(location, level, size)
            except openslide.OpenSlideError as error:
                raise UnreadableError(str(error)) from None
            self.slide = fresh
            return image


class OpenSlideLevel:
    reader = "openslide"
    grain = 128  # Each failure costs a reopening.

    def __init__(self, handle: OpenSlideHandle, index: int) -> None:
        self._handle, self._index = handle, index
        self.downsample = handle.slide.level_downsamples[index]

    def read(self, x: int, y: int, width: int, height: int) -> Pixels:
        # OpenSlide interpolates between the level's pixels. Starting on one of them keeps the blur least.
        image = self._handle.read(
            (round(x * self.downsample), round(y * self.downsample)), self._index, (width, height)
        )
        canvas = Image.new("RGB", image.size, "white")
        canvas.paste(image, mask=image)
        return np.array(canvas)


class StoredTiles:
    """A tiled TIFF page, or three that hold a colour each.

    JPEG tiles can be decoded at a half, a quarter or an eighth of their size, for less work.
    """

    reader = "tiles"

    def __init__(self, descriptor: int, pages: Sequence[tifffile.TiffPage], downsample: float, reduction: int) -> None:
        self.downsample, self._descriptor, self._page = downsample * reduction, descriptor, pages[0].keyframe
        page = self._page
        self._height, self._width = (math.ceil(side / reduction) for side in (page.imagelength, page.imagewidth))
        self._tile_height, self._tile_width = page.tilelength // reduction, page.tilewidth // reduction
        self.grain = self._tile_width // 2
        self._across = math.ceil(page.imagewidth / page.tilewidth)
        tiles = self._across * math.ceil(page.imagelength / page.tilelength)
        # A page may itself hold its colours one after another.
        self._planes = [(each, first) for each in pages for first in range(0, len(each.dataoffsets), tiles)]
        self._is_rgb, self._decode = page.photometric == tifffile.PHOTOMETRIC.RGB, page.decode
        # Neighbouring regions share the tiles on their border.
        self._tile = lru_cache(TILE_CACHE_BYTES // (3 * self._tile_height * self._tile_width))(self._decode_tile)

    @staticmethod
    def reductions(pages: Sequence[tifffile.TiffPage]) -> list[int]:
        """The sizes that a level can be decoded at. There are none for one that must go through OpenSlide."""
        page = pages[0].keyframe
        if not page.is_tiled or page.samplesperpixel * len(pages) != 3 or page.dtype != np.uint8:
            return []
        is_plain = page.photometric == (tifffile.PHOTOMETRIC.MINISBLACK if pages[1:] else tifffile.PHOTOMETRIC.RGB)
        is_ycbcr = page.photometric == tifffile.PHOTOMETRIC.YCBCR and page.planarconfig == tifffile.PLANARCONFIG.CONTIG
        if page.compression == JPEG and (is_plain or is_ycbcr):
            return [factor for factor in (1, 2, 4, 8) if page.tilewidth % factor == page.tilelength % factor == 0]
        codecs = (*JPEG_2000, *LOSSLESS, *(OME_JPEG_2000 if page.parent.is_ome else ()))
        return [1] if page.compression in codecs and is_plain else []

    def read(self, x: int, y: int, width: int, height: int) -> Pixels:
        pixels = np.full((height, width, 3), WHITE, np.uint8)
        for row, from_y, to_y in _overlaps(y, height, self._tile_height, self._height):
            for column, from_x, to_x in _overlaps(x, width, self._tile_width, self._width):
                if (tile := self._tile(row * self._across + column)) is not None:
                    pixels[to_y, to_x] = tile[from_y, from_x]
        return pixels

    def forget(self) -> None:
        self._tile.cache_clear()

    def _decode_tile(self, index: int) -> Pixels | None:
        try:
            if not all(page.databytecounts[first + index] for page, first in self._planes):
                return None
            planes = [self._decode_plane(page, first + index) for page, first in self._planes]
            return (np.dstack(planes) if planes[1:] else planes[0]).reshape(self._tile_height, self._tile_width, 3)
        except Exception as error:  # Each codec has an error of its own.
            raise UnreadableError(f"tile {index}: {error}") from None

    def _decode_plane(self, page: tifffile.TiffPage, index: int) -> Pixels:
        data = os.pread(self._descriptor, page.databytecounts[index], page.dataoffsets[index])
        height, width = self._tile_height, self._tile_width
        if self._page.compression == JPEG:
            stream = as_tagged(page.jpegtables or b"", data, self._is_rgb)
            tile = simplejpeg.decode_jpeg(
                stream, "GRAY" if self._planes[1:] else "RGB", min_height=height, min_width=width
            )
        elif self._page.compression in JPEG_2000 + OME_JPEG_2000:
            # tifffile would believe a subsampling tag, which means nothing here.
            tile = imagecodecs.jpeg2k_decode(data)
        else:
            tile = self._decode(data, index, _fullsize=True)[0]
        return np.asarray(tile, np.uint8).reshape(height, width, -1)


def _overlaps(start: int, length: int, tile: int, limit: int) -> list[tuple[int, slice, slice]]:
    """Along one axis: each tile that a span touches, the part of the tile, and its place in the span."""
    low, high = max(start, 0), min(start + length, limit)
    found = []
    for index in range(low // tile, math.ceil(high / tile) if high > low else 0):
        first, last = max(low, index * tile), min(high, (index + 1) * tile)
        found.append((index, slice(first - index * tile, last - index * tile), slice(first - start, last - start)))
    return found
