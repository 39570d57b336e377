"""Telling tissue from glass and pen ink on a thumbnail.

The thresholds are fixed, and relative to the slide's own glass. One chosen from the histogram, such as Otsu's,
loses pale tissue beside dark.
"""

from dataclasses import dataclass

import cv2
import numpy as np
from numpy.typing import NDArray

from fedslide.client.slides.levels import Pixels

Mask = NDArray[np.bool_]
LEAST_COLOUR = 7
"""Of 255, between a pixel's strongest and weakest channel, once the glass is white."""
GAP_MICRONS = 50
INK_SPECK_MICRONS = 50
INK_MARGIN_MICRONS = 40
INK_FRINGE_MICRONS = 800
SMALLEST_PIECE_MM2 = 0.01
LARGEST_HOLE_MM2 = 0.03


@dataclass(frozen=True)
class Masks:
    tissue: Mask
    ink: Mask


def find_tissue(pixels: Pixels, mpp: float) -> Masks:
    red, green, blue = _white_balanced(pixels)
    brightest = np.maximum(np.maximum(red, green), blue)
    colour = brightest - np.minimum(np.minimum(red, green), blue)

    # Haematoxylin and eosin both absorb green most, and neither is as pure a colour as a marker's.
    greenish = (green > red + 8) & (green - red > blue - green)
    bluish = (blue > red + 40) & (red < green + 10)
    reddish = (red > green + 5) & (4 * np.abs(blue - green) < red - green)
    black = (brightest < 45) | ((5 * colour < brightest) & (brightest < 110))
    # Thin green or black ink over pink tissue comes out a muddy grey.
    muddy = (3 * colour < brightest) & (brightest < 150)
    ink = _strokes(greenish | black | (bluish & (2 * colour > brightest)), greenish | bluish | black | muddy, mpp)
    ink |= _strokes(reddish & (6 * (blue - green) < colour) & (4 * colour > 3 * brightest), reddish, mpp)

    # Shadows, dust and the coverslip's edge are dark without much colour.
    stained = (colour >= LEAST_COLOUR) & (8 * colour > 255 - brightest) & ~ink
    pixels_per_mm2 = (1000 / mpp) ** 2
    tissue = _without_small(stained, SMALLEST_PIECE_MM2 / 10 * pixels_per_mm2)
    tissue = _without_small(
        _morph(tissue, cv2.MORPH_CLOSE, GAP_MICRONS / mpp) & ~ink, SMALLEST_PIECE_MM2 * pixels_per_mm2
    )
    if tissue.any():
        tissue = ~_without_small(~tissue, LARGEST_HOLE_MM2 * pixels_per_mm2) & ~ink
    return Masks(tissue, ink)


def _strokes(pure: Mask, faded: Mask, mpp: float) -> Mask:
    """Pen strokes with their fading edges, whose colours count as ink only because they adjoin a stroke."""
    core = _morph(pure, cv2.MORPH_OPEN, INK_SPECK_MICRONS / mpp)
    if not core.any():
        return core
    side = max(3, round(2 * INK_SPECK_MICRONS / mpp))
    mostly_faded = cv2.blur(faded.view(np.uint8) * np.uint8(255), (side, side)) > 127
    near = cv2.distanceTransform((~core).view(np.uint8), cv2.DIST_L2, 3) < INK_FRINGE_MICRONS / mpp
    pieces = np.asarray(cv2.connectedComponents((core | (mostly_faded & near)).view(np.uint8))[1], np.int32)
    return _morph(np.isin(pieces, np.unique(pieces[core])), cv2.MORPH_DILATE, 2 * INK_MARGIN_MICRONS / mpp)


def _morph(mask: Mask, operation: int, diameter: float) -> Mask:
    side = 2 * max(1, round(diameter / 2)) + 1
    kernel = cv2.getStructuringElement(cv2.MORPH_ELLIPSE, (side, side))
    return np.asarray(cv2.morphologyEx(mask.view(np.uint8), operation, kernel)).view(np.bool_)


def _white_balanced(pixels: Pixels) -> list[NDArray[np.int16]]:
    """The three channels, lightly smoothed, and scaled so that the glass is white."""
    smooth = cv2.medianBlur(pixels, 3)
    sample = smooth[::4, ::4].reshape(-1, 3)
    darkest, brightest = sample.min(1), sample.max(1)
    # Pure white is an unscanned area, and says nothing about the lamp.
    bright = sample[(darkest > 190) & (darkest < 255) & (brightest - darkest < 25)]
    glass = np.full(3, 255.0)
    if len(bright) > len(sample) / 50:
        # The glass is the brightest of it: pale tissue may well be commoner.
        candidate = np.median(bright[bright[:, 1] >= np.percentile(bright[:, 1], 90)], axis=0)
        # A pink "glass" is pale tissue on a background of pure white.
        if candidate[1] + LEAST_COLOUR / 2 >= candidate[[0, 2]].min() or (darkest == 255).mean() < 0.01:
            glass = candidate
    curves = np.minimum(np.arange(256)[:, None] * 255 / glass, 255).round().astype(np.uint8)
    return [channel.astype(np.int16) for channel in cv2.split(cv2.LUT(smooth, curves[None]))]


def _without_small(mask: Mask, pixels: float) -> Mask:
    _, pieces, statistics, _ = cv2.connectedComponentsWithStats(mask.view(np.uint8))
    large = statistics[:, cv2.CC_STAT_AREA] >= pixels
    large[0] = False
    return large[np.asarray(pieces, np.int32)]
