"""A small picture of a whole slide, made in bounded memory whether or not the slide has a pyramid."""

import math
from dataclasses import dataclass

import numpy as np

from fedslide.client.slides.levels import WHITE, Pixels, UnreadableError
from fedslide.client.slides.scan import Box, Scan

MICRONS_PER_PIXEL = 16.0
SHORTEST_SIDE, LONGEST_SIDE = 768, 3072
SOURCE_BLOCK = 2048


@dataclass(frozen=True)
class Thumbnail:
    """It covers the scan's bounds."""

    pixels: Pixels
    mpp: float
    unreadable_share: float


def make_thumbnail(scan: Scan) -> Thumbnail:
    microns = scan.bounds.width * scan.mpp[0], scan.bounds.height * scan.mpp[1]
    mpp = max(min(MICRONS_PER_PIXEL, max(microns) / SHORTEST_SIDE), max(microns) / LONGEST_SIDE, *scan.mpp)
    width, height = (math.ceil(side / mpp) for side in microns)
    across, down = mpp / scan.mpp[0], mpp / scan.mpp[1]
    level = scan.level_for(min(across, down))
    shrink = max(across, down) / level.downsample
    pixels = np.full((height, width, 3), WHITE, np.uint8)

    def fill(left: int, top: int, side: int) -> int:
        """Read one square, in quarters where it is damaged, and count the pixels that stay unread."""
        part = pixels[top : top + side, left : left + side]
        rows, columns = part.shape[:2]
        if not part.size:
            return 0
        try:
            box = Box(scan.bounds.x + left * across, scan.bounds.y + top * down, columns * across, rows * down)
            part[:] = scan.read(box, columns, rows)
        except UnreadableError:
            if side * shrink <= level.grain or side == 1:
                return int(rows * columns)
            return sum(fill(left + dx, top + dy, side // 2) for dy in (0, side // 2) for dx in (0, side // 2))
        return 0

    block = 1 << max(0, int(math.log2(SOURCE_BLOCK / shrink)))
    unread = sum(fill(left, top, block) for top in range(0, height, block) for left in range(0, width, block))
    return Thumbnail(pixels, mpp, unread / (width * height))
