"""Telling tissue from glass and pen ink on a thumbnail.

The thresholds are fixed, and relative to the slide's own glass. One chosen from the histogram, such as Otsu's,
loses pale tissue beside dark.
"""

from dataclasses import dataclass

import cv2
import numpy as np

from fedslide.client.slides.background import find_unscanned, glass_colour
from fedslide.client.slides.ink import find_ink, is_brown
from fedslide.client.slides.levels import WHITE, Pixels
from fedslide.client.slides.masks import Mask, morph, without_small

LEAST_COLOUR = 7
"""Of 255, between a pixel's strongest and weakest channel, once the glass is white."""
LIGHT_GREY = 190
GAP_MICRONS = 50
SMALLEST_PIECE_MM2 = 0.01
LARGEST_HOLE_MM2 = 0.03
FAT_CELL_MICRONS, FEWEST_CELLS_ACROSS = 128, 3
# Of 255: how much more green than red a cell's walls take on average, and how dark a line JPEG alone may draw.
FAINTEST_WALLS, COMPRESSION_NOISE = 0.2, 4
# A sensor's noise is pink in some cells by chance.
STANDARD_ERRORS = 2.5


@dataclass(frozen=True)
class Masks:
    tissue: Mask
    ink: Mask
    unscanned: Mask
    """Where the file is black for lack of pixels."""


def find_tissue(pixels: Pixels, mpp: float) -> Masks:
    if (unscanned := find_unscanned(pixels, mpp)).any():
        pixels = np.where(unscanned[..., None], np.uint8(WHITE), pixels)
    smooth = np.asarray(cv2.medianBlur(pixels, 3), np.uint8)
    if np.ptp(glass := glass_colour(smooth)) > LEAST_COLOUR:  # Against tinted glass, a light grey fill has a colour.
        red, green, blue = cv2.split(smooth)
        smooth[(red == green) & (green == blue) & (red > LIGHT_GREY)] = WHITE
    curves = np.minimum(np.arange(256)[:, None] * 255 / glass, 255).round().astype(np.uint8)[None]
    red, green, blue = cv2.split(cv2.LUT(smooth, curves))
    channels = [channel.astype(np.int16) for channel in (red, green, blue)]
    brightest = cv2.max(cv2.max(red, green), blue).astype(np.int16)
    colour = brightest - cv2.min(cv2.min(red, green), blue).astype(np.int16)
    brown = is_brown(channels)
    ink = find_ink(channels, brightest, colour, ~brown, mpp)

    # Shadows, dust and the coverslip's edge are dark without much colour.
    stained = (((colour >= LEAST_COLOUR) & (8 * colour > 255 - brightest)) | brown) & ~ink
    pixels_per_mm2 = (1000 / mpp) ** 2
    tissue = without_small(stained, SMALLEST_PIECE_MM2 / 10 * pixels_per_mm2)
    tissue = without_small(
        morph(tissue, cv2.MORPH_CLOSE, GAP_MICRONS / mpp) & ~ink, SMALLEST_PIECE_MM2 * pixels_per_mm2
    )
    tissue |= _fat(pixels, tissue | ink | unscanned, mpp) & ~ink
    if tissue.any():
        tissue = ~without_small(~tissue, LARGEST_HOLE_MM2 * pixels_per_mm2) & ~ink
    return Masks(tissue, ink, unscanned)


def _fat(pixels: Pixels, explained: Mask, mpp: float) -> Mask:
    """A net of pink lines, each too thin to colour a pixel much. Scratches and noise are not pink on average."""
    red, green = (cv2.morphologyEx(c, cv2.MORPH_BLACKHAT, np.ones((5, 5), np.uint8)) for c in cv2.split(pixels)[:2])
    counted = ~morph(explained, cv2.MORPH_DILATE, 4, cv2.MORPH_RECT) & (cv2.max(red, green) > COMPRESSION_NOISE)
    walls = np.subtract(green, red, out=np.zeros(red.shape, np.float32), where=counted, dtype=np.float32)
    cells = [max(1, round(side * mpp / FAT_CELL_MICRONS)) for side in explained.shape[::-1]]
    mean, square = (cv2.resize(each, cells, interpolation=cv2.INTER_AREA) for each in (walls, walls * walls))
    net = np.asarray(mean > np.maximum(FAINTEST_WALLS, STANDARD_ERRORS * np.sqrt(square * mean.size / walls.size)))
    # A fat cell may be wider than a square, which then has no wall in it.
    net = morph(net, cv2.MORPH_CLOSE, FEWEST_CELLS_ACROSS - 1, cv2.MORPH_RECT)
    net = morph(np.pad(net, 1), cv2.MORPH_OPEN, FEWEST_CELLS_ACROSS - 1, cv2.MORPH_RECT)[1:-1, 1:-1]
    return np.asarray(cv2.resize(net.astype(np.uint8), explained.shape[::-1], interpolation=cv2.INTER_NEAREST) > 0)
