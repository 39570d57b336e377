"""Telling pen ink from the stains and the blood that have its colours."""

from collections.abc import Sequence

import cv2
import numpy as np
from numpy.typing import NDArray

from fedslide.client.slides.masks import Mask, morph, roughness

SPECK_MICRONS, MARGIN_MICRONS, FRINGE_MICRONS = 50, 40, 800
# A shape's area over the square of its half width. A disc has 3, and a stroke three times as long as wide 12.
STROKE_SHAPE = 12
FLAT, EVEN, NEARLY_EVEN = 3, 8, 24
WIDEST_DOT_MICRONS = 1500


def is_brown(channels: Sequence[NDArray[np.int16]]) -> Mask:
    """DAB, however dense, absorbs blue most and red least. Red ink hardly absorbs red, and black ink all alike."""
    red, green, blue = channels
    return (red < 150) & (2 * red > 3 * blue + 12) & (red > green + 4) & (green + 3 >= blue)


def find_ink(
    channels: Sequence[NDArray[np.int16]],
    brightest: NDArray[np.int16],
    colour: NDArray[np.int16],
    not_brown: Mask,
    mpp: float,
) -> Mask:
    """The channels are scaled so that the glass is white."""
    red, green, blue = channels
    # Haematoxylin and eosin both absorb green most, and neither is as pure a colour as a marker's.
    greenish = (green > red + 8) & (green - red > blue - green)
    bluish = (blue > red + 40) & (red < green + 10)
    reddish = (red > green + 5) & (4 * np.abs(blue - green) < red - green)
    black = ((brightest < 45) | ((5 * colour < brightest) & (brightest < 110))) & not_brown
    if (brownish := ~not_brown & (brightest < 60)).any():  # Some black pens are brownish, but flatter than any DAB.
        black |= morph(brownish & (roughness(red.astype(np.uint8)) <= FLAT), cv2.MORPH_OPEN, 4 * SPECK_MICRONS / mpp)
    # Thin green or black ink over pink tissue comes out a muddy grey.
    muddy = (3 * colour < brightest) & (brightest < 150)
    dark = morph(greenish | black | (bluish & (2 * colour > brightest)), cv2.MORPH_OPEN, SPECK_MICRONS / mpp)
    pure_red = reddish & (6 * (blue - green) < colour) & (4 * colour > 3 * brightest) & not_brown
    drawn = _drawn(morph(pure_red, cv2.MORPH_OPEN, SPECK_MICRONS / mpp), reddish, channels, mpp)
    return _with_fringe(dark, greenish | bluish | black | muddy, mpp) | _with_fringe(drawn, reddish, mpp)


def _drawn(core: Mask, reddish: Mask, channels: Sequence[NDArray[np.int16]], mpp: float) -> Mask:
    """The red shapes that a pen made. Blood is mottled, and lies in pools or within the tissue."""
    if not core.any():
        return core
    red, green, blue = channels
    shapes = morph(reddish, cv2.MORPH_OPEN, SPECK_MICRONS / mpp) | core
    count, pieces, statistics, _ = cv2.connectedComponentsWithStats(shapes.view(np.uint8))
    depth = cv2.distanceTransform(np.pad(shapes, 1).view(np.uint8), cv2.DIST_L2, 3)[1:-1, 1:-1]
    rough = [roughness(channel.astype(np.uint8)) for channel in (red, green)]
    glass, is_drawn, reach = (green > 215) & (blue > 215), np.zeros(count, bool), max(4, round(2 * SPECK_MICRONS / mpp))
    for piece in np.unique(pieces[core]).tolist():
        x, y, width, height, area = statistics[piece].tolist()
        window = np.s_[max(y - reach, 0) : y + height + reach, max(x - reach, 0) : x + width + reach]
        own = pieces[window] == piece
        around = morph(own, cv2.MORPH_DILATE, 2 * reach, cv2.MORPH_RECT) & ~own & ~reddish[window]
        on_glass = glass[window][around].sum() / max(around.sum(), 1)
        in_red, in_green = (np.median(channel[window][own & core[window]]) for channel in rough)
        texture, half_width = max(in_red, in_green), float(depth[window][own].max())
        is_stroke = area > STROKE_SHAPE * half_width**2
        # Tissue shows through red ink in the red channel alone.
        signs = int(is_stroke) + int(on_glass > 0.15) + int((in_green if is_stroke else texture) <= EVEN)
        is_clot = not is_stroke and 2 * half_width * mpp > WIDEST_DOT_MICRONS and in_green > FLAT + 2
        is_drawn[piece] = not is_clot and (signs >= 2 or (on_glass > 0.85 and texture <= NEARLY_EVEN))
    return np.asarray(core & is_drawn[np.asarray(pieces, np.int32)])


def _with_fringe(core: Mask, faded: Mask, mpp: float) -> Mask:
    """Pen strokes with their fading edges, whose colours count as ink only because they adjoin a stroke."""
    if not core.any():
        return core
    side = max(3, round(2 * SPECK_MICRONS / mpp))
    mostly_faded = cv2.blur(faded.view(np.uint8) * np.uint8(255), (side, side)) > 127
    near = cv2.distanceTransform((~core).view(np.uint8), cv2.DIST_L2, 3) < FRINGE_MICRONS / mpp
    pieces = np.asarray(cv2.connectedComponents((core | (mostly_faded & near)).view(np.uint8))[1], np.int32)
    return morph(np.isin(pieces, np.unique(pieces[core])), cv2.MORPH_DILATE, 2 * MARGIN_MICRONS / mpp)
