"""Tiles whose streams and tags disagree about their colours."""

import numpy as np
from numpy.typing import NDArray

START, JFIF, ADOBE, SCAN = b"\xff\xd8", 0xE0, 0xEE, 0xDA
FRAMES = (0xC0, 0xC1, 0xC2)
ADOBE_SEGMENT = b"\xff\xee\x00\x0eAdobe\x00\x64\x00\x00\x00\x00"
YCBCR_AS_RGB = "its YCbCr colour space is labelled as if it were RGB, or had been converted"


def as_tagged(tables: bytes, tile: bytes, is_rgb: bool) -> bytes:
    """A whole JPEG stream that states the TIFF tag's colour space, whatever it stated itself, as OpenSlide has it.

    Only YCbCr is ever subsampled, so that overrules the tag.
    """
    stream, at, kept = tables[2:-2] + tile[2:], 0, []
    while stream[at + 1] != SCAN:
        end = at + (1 if stream[at + 1] == 0xFF else 2 + int.from_bytes(stream[at + 2 : at + 4]))
        if stream[at + 1] in FRAMES and len(set(stream[at + 11 : end : 3])) > 1:
            is_rgb = False
        if stream[at + 1] not in (JFIF, ADOBE):
            kept.append(stream[at:end])
        at = end
    return b"".join([START, ADOBE_SEGMENT, b"\0" if is_rgb else b"\1", *kept, stream[at:]])


def misread_colours(thumbnail: NDArray[np.uint8]) -> str | None:
    """What is wrong, if the colours are those of one colour space taken for another."""
    sample = thumbnail[:: (step := max(thumbnail.shape) // 200 + 1), ::step].reshape(-1, 3)
    sample = sample[(sample.min(1) < 250) & (sample.max(1) > 10)]  # Not what was never scanned.
    if len(sample) < 100:
        return None
    low, high = np.percentile(sample, [3, 97], axis=0)
    # Glass has a chroma of 128, and no stain takes it far from there.
    if high[0] > 200 and low[1:].min() > 85 and high[1] < 160 and high[2] < 195 and low[1] <= 131 >= low[2] - 15:
        return YCBCR_AS_RGB
    red, green, blue = sample.T.astype(int)
    if ((red > 200) & (np.abs(green - 128) < 4) & (np.abs(blue - 128) < 4)).mean() > 0.4:  # The glass, beside ink.
        return YCBCR_AS_RGB
    if ((red > 250) & (blue > 250) & (np.abs(green - 125) < 25)).mean() > 0.2:
        return "its RGB colour space is labelled as if it were YCbCr"
    return None
