"""A small picture of what was kept, for a person to check."""

from collections.abc import Collection

import cv2
import numpy as np
import simplejpeg

from fedslide.client.slides.layout import Layout, Region

LONGEST_SIDE = 640
KEPT, DROPPED, TISSUE, INK = (0, 90, 255), (230, 0, 0), (0, 170, 60), (255, 170, 0)


def draw_picture(layout: Layout, dropped: Collection[Region]) -> bytes:
    """A JPEG: regions as boxes, tissue and ink as outlines, and all that is not encoded faded."""
    height, width = layout.masks.tissue.shape
    scale = LONGEST_SIDE / max(height, width)
    size = max(1, round(width * scale)), max(1, round(height * scale))
    picture = cv2.resize(layout.thumbnail.pixels, size, interpolation=cv2.INTER_AREA)

    def corners(region: Region) -> tuple[tuple[int, int], tuple[int, int]]:
        rows, columns = region.window
        return (round(columns.start * scale), round(rows.start * scale)), (
            round(columns.stop * scale),
            round(rows.stop * scale),
        )

    encoded = np.zeros(size[::-1], np.uint8)
    for region in layout.regions:
        cv2.rectangle(encoded, *corners(region), 1, cv2.FILLED)
    tissue, ink = (
        cv2.resize(mask.view(np.uint8), size, interpolation=cv2.INTER_NEAREST)
        for mask in (layout.masks.tissue, layout.masks.ink)
    )
    unused = (encoded == 0) | (ink == 1)
    picture[unused] = picture[unused] // 2 + 120
    for small, colour in ((tissue, TISSUE), (ink, INK)):
        cv2.drawContours(picture, cv2.findContours(small, cv2.RETR_LIST, cv2.CHAIN_APPROX_SIMPLE)[0], -1, colour)
    for regions, colour, thickness in ((layout.regions, KEPT, 1), (dropped, DROPPED, 2)):
        for region in regions:
            cv2.rectangle(picture, *corners(region), colour, thickness)
    return bytes(simplejpeg.encode_jpeg(picture, quality=85))
