"""Operations on a thumbnail's masks."""

import cv2
import numpy as np
from numpy.typing import NDArray

Mask = NDArray[np.bool_]


def morph(mask: Mask, operation: int, diameter: float, shape: int = cv2.MORPH_ELLIPSE) -> Mask:
    side = 2 * max(1, round(diameter / 2)) + 1
    kernel = cv2.getStructuringElement(shape, (side, side))
    return np.asarray(cv2.morphologyEx(mask.view(np.uint8), operation, kernel)).view(np.bool_)


def without_small(mask: Mask, pixels: float) -> Mask:
    _, pieces, statistics, _ = cv2.connectedComponentsWithStats(mask.view(np.uint8))
    large = statistics[:, cv2.CC_STAT_AREA] >= pixels
    large[0] = False
    return mask if large[1:].all() else large.take(np.asarray(pieces, np.int32))


def roughness(channel: NDArray[np.uint8]) -> NDArray[np.uint8]:
    """The range of the values about each pixel."""
    return np.asarray(
        cv2.morphologyEx(np.ascontiguousarray(channel), cv2.MORPH_GRADIENT, np.ones((3, 3), np.uint8)), np.uint8
    )
