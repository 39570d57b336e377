"""What is behind the tissue: the glass in its lamp's colour, and areas that were never scanned."""

import cv2
import numpy as np
from numpy.typing import NDArray

from fedslide.client.slides.levels import Pixels
from fedslide.client.slides.masks import Mask, morph, roughness

DIMMEST_GLASS, ROUGHEST_GLASS, GLASS_SPREAD = 110, 3, 8
FAINTEST_TINT = 3.5
BLACK, DARK_GREY, SMALLEST_BLACK_MICRONS = 24, 70, 100


def find_unscanned(pixels: Pixels, mpp: float) -> Mask:
    """Some exporters fill with black or dark grey, quite evenly. Grey that reaches no edge is a pen's."""
    black = np.asarray(cv2.inRange(pixels, (0, 0, 0), (DARK_GREY,) * 3), np.uint8) > 0
    if not (black := morph(black, cv2.MORPH_OPEN, 2, cv2.MORPH_RECT)).any():
        return black
    even = black & (roughness(pixels[..., 0]) <= 2) & (np.abs(pixels[..., 0].astype(np.int16) - pixels[..., 2]) <= 3)
    core = morph(even, cv2.MORPH_OPEN, SMALLEST_BLACK_MICRONS / mpp, cv2.MORPH_RECT)
    if (grey := core & (pixels[..., 0] > BLACK)).any():
        pieces = np.asarray(cv2.connectedComponents(core.view(np.uint8))[1], np.int32)
        core &= ~grey | np.isin(pieces, _edge(pieces))
    # Compression smears the edge.
    return morph(core, cv2.MORPH_DILATE, 8, cv2.MORPH_RECT)


def glass_colour(smooth: Pixels) -> NDArray[np.floating]:
    sample = smooth[::4, ::4]
    darkest, brightest = _extremes(sample)
    # Pure white is an unscanned area, and says nothing about the lamp.
    bright = sample[(darkest > 190) & (darkest < 255) & (brightest - darkest < 25)]
    glass = np.full(3, 255.0)
    if len(bright) > darkest.size / 50:
        # The glass is the brightest of it: pale tissue may well be commoner.
        candidate = np.median(bright[bright[:, 1] >= np.percentile(bright[:, 1], 90)], axis=0)
        # A pink "glass" may be pale tissue on a background of pure white.
        if candidate[1] + FAINTEST_TINT >= candidate[[0, 2]].min() or (darkest == 255).mean() < 0.01:
            glass = candidate
    # Either no clear glass was found, or what was found may be an unscanned area.
    is_fill = glass.min() >= 251 or (np.ptp(glass) == 0 and (sample == glass).all(2).sum() > len(bright) / 20)
    tinted = _tinted_glass(smooth, glass[0]) if is_fill else None
    return glass if tinted is None else tinted


def _tinted_glass(smooth: Pixels, fill: float) -> NDArray[np.floating] | None:
    """A wide, even, pale area that reaches the picture's edge, or that has something darker in it."""
    sample = smooth[::4, ::4].astype(np.int16)
    darkest, brightest = _extremes(sample)
    scanned = (darkest < 251) & ((darkest < fill - 2) | (brightest > fill + 2))
    even = scanned & (darkest > DIMMEST_GLASS) & (3 * (brightest - darkest) < brightest)
    even &= roughness(smooth[..., 1])[::4, ::4] <= ROUGHEST_GLASS
    if even.sum() <= max(scanned.sum() / 8, even.size / 100):
        return None
    candidates = sample[even]
    colour = np.median(candidates[candidates[:, 1] >= np.percentile(candidates[:, 1], 50)], axis=0)
    alike = np.abs(sample - colour).max(2) <= GLASS_SPREAD
    if (alike & even).sum() < 0.6 * alike.sum():  # Only the smoother half of some tissue.
        return None
    filled = np.zeros(alike.shape, np.uint8)
    outlines = cv2.findContours(alike.view(np.uint8), cv2.RETR_EXTERNAL, cv2.CHAIN_APPROX_SIMPLE)[0]
    cv2.drawContours(filled, outlines, -1, (1,), cv2.FILLED)
    holds_tissue = ((filled > 0) & (sample[..., 1] < colour[1] - 20)).sum() > alike.sum() / 100
    # A grey fill may be the glass itself, so then it takes both signs.
    signs = int(_edge(alike).mean() > 0.1) + int(holds_tissue)
    return np.asarray(colour) if signs >= (1 if fill >= 251 else 2) else None


def _edge(picture: np.ndarray) -> np.ndarray:
    return np.concatenate([picture[0], picture[-1], picture[:, 0], picture[:, -1]])


def _extremes(sample: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Of each pixel's channels. NumPy's own `min` is slow along so short an axis."""
    red, green, blue = np.moveaxis(sample, 2, 0)
    return np.minimum(np.minimum(red, green), blue), np.maximum(np.maximum(red, green), blue)
