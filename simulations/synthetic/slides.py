"""Generated pyramidal slides, for the demo, the tests and the benchmarks. They only look a little like tissue."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import cv2
import numpy as np
import simplejpeg
import tifffile
from numpy.random import Generator

from fedslide.client.slides.levels import Pixels
from fedslide.client.slides.macenko import TARGET_STAINS

TILE = 256
GLASS = 243
TEXTURE_MICRONS = 512
Painter = Callable[[int, int, int, float], Pixels]
"""Gives the square at (x, y) with this side, all in the pixels of a level with this downsample."""


@dataclass(frozen=True)
class Look:
    """How a class's tissue is built. Sizes are in microns."""

    nucleus: float = 4
    nuclei_per_mm2: int = 3000
    lumen: float = 0
    lumina_per_mm2: int = 0
    elongation: float = 1


@dataclass(frozen=True)
class Stain:
    """A laboratory's habits."""

    haematoxylin: float = 1
    eosin: float = 1


def draw_texture(look: Look, stain: Stain, mpp: float, rng: Generator) -> Pixels:
    """A square of tissue that repeats."""
    side, area = round(TEXTURE_MICRONS / mpp), (TEXTURE_MICRONS / 1000) ** 2
    stroma = cv2.resize(rng.random((24, 24), np.float32), (side, side), interpolation=cv2.INTER_CUBIC)
    eosin, haematoxylin = 0.45 + 0.3 * stroma, np.full((side, side), 0.12, np.float32)
    direction = rng.uniform(0, 180)
    for x, y, size in rng.random((round(look.nuclei_per_mm2 * area * rng.uniform(0.85, 1.15)), 3)):
        radius = look.nucleus * (0.7 + 0.6 * size) / mpp
        axes = max(1, round(radius * look.elongation)), max(1, round(radius))
        cv2.ellipse(
            haematoxylin, (int(x * side), int(y * side)), axes, direction + 40 * size, 0, 360, 1 + size, cv2.FILLED
        )
    for x, y, size in rng.random((round(look.lumina_per_mm2 * area), 3)):
        centre, radius = (int(x * side), int(y * side)), round(look.lumen * (0.7 + 0.6 * size) / mpp)
        cv2.circle(haematoxylin, centre, radius + round(6 / mpp), 1.1, cv2.FILLED)
        for layer in (haematoxylin, eosin):
            cv2.circle(layer, centre, radius, 0.02, cv2.FILLED)
    amounts = np.dstack([stain.haematoxylin * haematoxylin, stain.eosin * eosin])
    amounts = cv2.GaussianBlur(amounts, (3, 3), 0) * (1 + 0.12 * rng.standard_normal((side, side, 1), np.float32))
    return np.asarray(np.clip(GLASS * np.exp(-amounts @ TARGET_STAINS.T.astype(np.float32)), 0, 255), np.uint8)


def tissue_painter(texture: Pixels, blobs: Sequence[tuple[float, float, float, float]]) -> Painter:
    """Glass with ellipses of tissue, each given as its centre and its two radii in level-0 pixels."""
    scaled: dict[float, Pixels] = {}

    def paint(x: int, y: int, side: int, downsample: float) -> Pixels:
        if downsample not in scaled:
            size = max(1, round(len(texture) / downsample))
            small = cv2.resize(texture, (size, size), interpolation=cv2.INTER_AREA)
            scaled[downsample] = np.pad(small, ((0, side), (0, side), (0, 0)), mode="wrap").astype(np.uint8)
        period = len(scaled[downsample]) - side
        columns, rows = (x + np.arange(side)) * downsample, (y + np.arange(side)) * downsample
        inside = np.zeros((side, side), bool)
        for centre_x, centre_y, across, down in blobs:
            from_x, from_y = ((columns - centre_x) / across) ** 2, ((rows - centre_y) / down) ** 2
            if from_x.min() + from_y.min() < 1:
                inside |= from_x < 1 - from_y[:, None]
        square = np.full((side, side, 3), GLASS, np.uint8)
        tissue = scaled[downsample][y % period : y % period + side, x % period : x % period + side]
        return np.asarray(cv2.copyTo(tissue, inside.view(np.uint8), square), np.uint8)

    return paint


def write_slide(
    path: Path,
    paint: Painter,
    size: tuple[int, int],
    mpp: float | None,
    downsamples: Sequence[float] = (1, 4),
    **tags: Any,
) -> Path:
    """A JPEG pyramid in Aperio's layout, written a tile at a time. `tags` go to tifffile."""

    def tiles(width: int, height: int, downsample: float) -> Iterator[bytes]:
        glass = np.full((TILE, TILE, 3), GLASS, np.uint8)
        blank = simplejpeg.encode_jpeg(glass, 80, colorsubsampling="420")
        for y in range(0, height, TILE):
            for x in range(0, width, TILE):
                square = paint(x, y, TILE, downsample)
                yield (
                    blank
                    if np.array_equal(square, glass)
                    else simplejpeg.encode_jpeg(square, 80, colorsubsampling="420")
                )

    described = f"Aperio Image Library, synthetic\n{size[0]}x{size[1]}|AppMag = 20" + (f"|MPP = {mpp}" if mpp else "")
    with tifffile.TiffWriter(path, bigtiff=math.prod(size) > 1 << 32) as tiff:
        for downsample in downsamples:
            width, height = (int(side / downsample) for side in size)
            options = {"description": described, "subfiletype": int(downsample > 1), **tags}
            tiff.write(
                tiles(width, height, downsample),
                shape=(height, width, 3),
                dtype="uint8",
                tile=(TILE, TILE),
                compression="jpeg",
                photometric="ycbcr",
                subsampling=(2, 2),
                metadata=None,
                **options,
            )
    return path
