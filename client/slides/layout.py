"""Which regions of a slide are encoded, and reading them."""

import math
from collections import defaultdict
from dataclasses import dataclass
from typing import NamedTuple

import cv2
import numpy as np

from fedslide.client.slides.colour_spaces import misread_colours
from fedslide.client.slides.levels import Pixels
from fedslide.client.slides.regions import Cutting
from fedslide.client.slides.scan import Box, Scan
from fedslide.client.slides.thumbnail import Thumbnail, make_thumbnail
from fedslide.client.slides.tissue import Masks, find_tissue
from fedslide.common.encoders.tilings import Tiling
from fedslide.common.runtime.errors import InputError

LEAST_TISSUE = 0.25
SMALLEST_BIOPSY_MM2 = 0.03
PIECE_COVERED = 0.6


class Region(NamedTuple):
    box: Box
    window: tuple[slice, slice]
    """Its rows and columns on the thumbnail."""


@dataclass(frozen=True)
class Layout:
    scan: Scan
    tiling: Tiling
    thumbnail: Thumbnail
    masks: Masks
    regions: list[Region]

    @property
    def reader(self) -> str:
        return self.scan.level_for(self.tiling.mpp / max(self.scan.mpp)).reader

    def cutting(self, region: Region) -> Cutting:
        ink, whole = self.masks.ink[region.window] | self.masks.unscanned[region.window], None
        if ink.any():
            # At the slide's edge the window is cut short.
            rows, columns = (part.stop - part.start for part in region.window)
            whole = np.pad(ink, ((0, rows - ink.shape[0]), (0, columns - ink.shape[1]))).astype(np.uint8) * 255
        return Cutting(region.box, self.tiling.pixels, whole)

    def read(self, region: Region) -> Pixels:
        """A region at the tiling's scale, with any pen ink or black background painted out."""
        return self.cutting(region).read(self.scan)


def lay_out(scan: Scan, tiling: Tiling) -> Layout:
    thumbnail = make_thumbnail(scan)
    if fault := misread_colours(thumbnail.pixels):
        raise InputError(f"{scan.path} has impossible colours: {fault}. Convert it again, or give the original file.")
    masks = find_tissue(thumbnail.pixels, thumbnail.mpp)
    side, stride = tiling.pixels * tiling.mpp, tiling.stride * tiling.mpp

    def starts(pixels: float, mpp: float) -> list[float]:
        return [index * stride for index in range(max(0, math.ceil((pixels * mpp - side) / stride)) + 1)]

    def span(start: float) -> slice:
        return slice(round(start / thumbnail.mpp), round((start + side) / thumbnail.mpp))

    (across, down), bounds = scan.mpp, scan.bounds
    grid = [
        Region(
            Box(bounds.x + left / across, bounds.y + top / down, side / across, side / down), (span(top), span(left))
        )
        for top in starts(bounds.height, down)
        for left in starts(bounds.width, across)
    ]
    chosen = _choose(grid, masks, (side / thumbnail.mpp) ** 2, SMALLEST_BIOPSY_MM2 * (1000 / thumbnail.mpp) ** 2)
    return Layout(scan, tiling, thumbnail, masks, [grid[index] for index in sorted(chosen)])


def _choose(grid: list[Region], masks: Masks, region_area: float, smallest_biopsy: float) -> set[int]:
    """Regions that are a quarter tissue and not mostly ink, then the best regions of each piece that those miss.

    A needle core can be far thinner than a region.
    """
    _, pieces, statistics, _ = cv2.connectedComponentsWithStats(masks.tissue.view(np.uint8))
    chosen, covered = set(), np.zeros_like(masks.tissue)
    candidates = defaultdict(list)
    for index, region in enumerate(grid):
        tissue = np.count_nonzero(masks.tissue[region.window])
        if tissue >= LEAST_TISSUE * region_area and tissue > np.count_nonzero(masks.ink[region.window]):
            chosen.add(index)
            covered[region.window] = True
        elif tissue:
            for piece, count in zip(
                *np.unique(pieces[region.window][masks.tissue[region.window]], return_counts=True), strict=True
            ):
                candidates[piece].append((-count, index))
    areas = statistics[:, cv2.CC_STAT_AREA]
    seen = np.bincount(pieces[covered], minlength=len(areas))
    for piece, options in sorted(candidates.items()):
        for _, index in sorted(options):
            if areas[piece] < smallest_biopsy or seen[piece] >= PIECE_COVERED * areas[piece]:
                break
            window = grid[index].window
            seen += np.bincount(pieces[window][~covered[window]], minlength=len(areas))
            covered[window] = True
            chosen.add(index)
    return chosen
