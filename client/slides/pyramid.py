"""Which of a TIFF's pages are levels of its slide, and which of those can be decoded without OpenSlide."""

import math
import re
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple
from xml.etree import ElementTree

import cv2
import numpy as np
import tifffile

from fedslide.client.slides.levels import Level, StoredTiles, UnreadableError
from fedslide.common.runtime.errors import InputError

Size = tuple[int, int]
MICRONS_IN = {"µm": 1, "μm": 1, "um": 1, "nm": 1e-3, "mm": 1e3, "cm": 1e4, "m": 1e6, "in": 25400, "Å": 1e-4}
# A channel's name, or its RGBA colour as a signed number.
COLOURS = {
    name: index
    for index, names in enumerate([("red", "r", "-16776961"), ("green", "g", "16711935"), ("blue", "b", "65535")])
    for name in names
}
LARGEST_PHOTOGRAPH = 4096
# Of 255: how far two views of one place may differ.
SAME_PLACE = 30


class Ome(NamedTuple):
    levels: list[list[tifffile.TiffPage]]
    """Each is one page, or three for red, green and blue."""
    mpp: tuple[float, float]
    """Zeros where it states none."""


def size_of(page: tifffile.TiffPage) -> Size:
    return page.keyframe.imagewidth, page.keyframe.imagelength


def tiled_pages(tiff: tifffile.TiffFile) -> list[tifffile.TiffPage]:
    """With the first page's SubIFDs, where libvips and Bio-Formats keep a pyramid."""
    pages = [page.aspage() for page in (*tiff.pages, *(tiff.pages.first.pages or ()))]
    return [page for page in pages if page.is_tiled]


def check_whole(path: Path, pages: Sequence[tifffile.TiffPage]) -> None:
    if any(np.add(page.dataoffsets, page.databytecounts).max() > page.parent.filehandle.size for page in pages):
        raise InputError(f"{path} is truncated: its tiles run past the end of the file. Copy it again.")


def read_ome(path: Path, tiff: tifffile.TiffFile) -> Ome:
    """Its largest image. The others are its label and overview."""
    series = max(tiff.series, key=lambda each: math.prod(size_of(each.keyframe)))
    sizes = dict(zip(series.axes, series.shape, strict=True))
    size, channels, samples = size_of(series.keyframe), sizes.get("C", 1), sizes.get("S", 1)
    described = ElementTree.fromstring(tiff.ome_metadata or "").iterfind(".//{*}Pixels")
    pixels = next((e for e in described if (e.get("SizeX"), e.get("SizeY")) == tuple(map(str, size))), None)
    stated_channels = [] if pixels is None else pixels.findall("{*}Channel")
    names = [each.get("Name", "").lower() for each in stated_channels]
    if channels * samples not in (3, 4) or channels == 4 or series.dtype != np.uint8:
        raise InputError(
            f"{path} has {channels * samples} channels of {series.dtype}, not red, green and blue of "
            "8 bits. Export it as a brightfield RGB image."
        )
    if channels == 3 and any("dapi" in name or "hoechst" in name for name in names):
        raise InputError(f"{path} has the fluorescence channels {', '.join(names)}. Give a brightfield slide.")
    colours = [
        COLOURS.get(name, COLOURS.get(e.get("Color", ""), -1)) for name, e in zip(names, stated_channels, strict=True)
    ]
    order = [colours.index(colour) for colour in range(3)] if sorted(colours) == [0, 1, 2] else range(channels)
    # Of several focal planes or times, the first.
    step = math.prod(series.shape[series.axes.find("C") + 1 : series.axes.index("Y")]) if channels > 1 else 0
    levels = [[level.pages[step * channel].aspage() for channel in order[:channels]] for level in series.levels]  # type: ignore[union-attr]
    stated = {} if pixels is None else pixels.attrib
    across, down = (
        float(stated.get(f"PhysicalSize{axis}", 0)) * MICRONS_IN.get(stated.get(f"PhysicalSize{axis}Unit", "µm"), 0)
        for axis in "XY"
    )
    return Ome(levels, (across, down))


def has_the_shape(size: Size, whole: Size) -> bool:
    """A level's sides are the slide's, divided and rounded."""
    downsample = max(whole) / max(size)
    return all(abs(side - full / downsample) <= 2 + 0.02 * side for side, full in zip(size, whole, strict=True))


def is_photograph(page: tifffile.TiffPage) -> bool:
    return bool(re.match(r"(?i)\s*(label|macro|overview)\b", page.keyframe.description))


def shows_the_same(level: Level, size: Size, finer: Level) -> bool:
    """A photograph of the label or the glass may have the slide's shape too, so the darkest places are compared."""
    if max(size) > LARGEST_PHOTOGRAPH or min(size) < 32:
        return True
    ratio, side = level.downsample / finer.downsample, 8
    try:
        whole = level.read(0, 0, *size)
        cells = cv2.resize(
            whole[: size[1] // side * side, : size[0] // side * side],
            None,
            fx=1 / side,
            fy=1 / side,
            interpolation=cv2.INTER_AREA,
        )
        shades = cells.min(2).ravel()
        dark = np.flatnonzero(shades <= (int(shades.min()) + int(shades.max())) / 2)
        gaps = []
        for row, column in (divmod(int(place), cells.shape[1]) for place in dark[:: len(dark) // 7 + 1]):
            x, y, length = (round(ratio * side * value) for value in (column, row, 1))
            gaps.append(np.abs(finer.read(x, y, length, length).mean((0, 1)) - cells[row, column]).max())
    except UnreadableError:
        return True
    return bool(np.median(gaps) <= SAME_PLACE)


def is_decodable(level: StoredTiles, page: tifffile.TiffPage) -> bool:
    """A stream of an unusual kind spoils every tile, and damage only a few."""
    counts = page.databytecounts[: -(-page.imagewidth // page.tilewidth) * -(-page.imagelength // page.tilelength)]
    for index in np.argsort(counts)[:-4:-1].tolist():
        row, column = divmod(index, -(-page.imagewidth // page.tilewidth))
        with suppress(UnreadableError):
            level.read(column * page.tilewidth, row * page.tilelength, 1, 1)
            return True
    return False
