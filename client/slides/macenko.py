"""Stain normalisation (Macenko et al., ISBI 2009) to one built-in target, which is no site's slide."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Self

import cv2
import numpy as np
from numpy.typing import NDArray

from fedslide.client.slides.levels import Pixels

# The reference values in common use: haematoxylin's and eosin's optical densities, and their 99th percentiles.
TARGET_STAINS = np.array([[0.5626, 0.2159], [0.7201, 0.8012], [0.4062, 0.5581]])
TARGET_STRENGTHS = np.array([1.9705, 1.0308])
DENSITY = -np.log((np.arange(256, dtype=np.float32) + 1) / 256)
TRANSPARENT = 0.15
LEAST_PIXELS = 200
LEAST_ANGLE = np.radians(3)


@dataclass(frozen=True)
class Macenko:
    mapping: NDArray[np.float32]
    """From a slide's optical densities to the target's."""

    @classmethod
    def fit(cls, images: Iterable[Pixels]) -> Self:
        """One estimate for a whole slide, since a single region may hold only one stain."""
        densities = np.concatenate([np.empty((0, 3)), *(DENSITY[image[::4, ::4].reshape(-1, 3)] for image in images)])
        stained = densities[densities.min(1) > TRANSPARENT]
        if len(stained) < LEAST_PIXELS:
            stained = densities[densities.max(1) > TRANSPARENT]
        if len(stained) < LEAST_PIXELS:
            return cls(np.eye(3, dtype=np.float32))
        unmix = np.linalg.pinv(estimate_stains(stained))
        strengths = np.maximum(np.percentile(stained @ unmix.T, 99, axis=0), TRANSPARENT)
        return cls((TARGET_STAINS * (TARGET_STRENGTHS / strengths) @ unmix).astype(np.float32))

    def __call__(self, pixels: Pixels) -> Pixels:
        light = cv2.exp(cv2.transform(cv2.LUT(pixels, DENSITY), -self.mapping))
        return np.asarray(cv2.convertScaleAbs(light, alpha=256, beta=-1), np.uint8)


def estimate_stains(densities: NDArray[np.floating]) -> NDArray[np.floating]:
    """`[3, 2]`: the two extreme directions in the densities' main plane, haematoxylin first."""
    plane = np.linalg.eigh(densities.T @ densities).eigenvectors[:, [2, 1]]
    plane *= np.sign(plane[:, 0].sum())
    along, across = (densities @ plane).T
    angles = np.percentile(np.arctan2(across, along), [1, 99])
    if angles[1] - angles[0] < LEAST_ANGLE:  # One colour only: there is nothing to unmix.
        return TARGET_STAINS
    stains = plane @ np.array([np.cos(angles), np.sin(angles)])
    return np.asarray(stains[:, np.argsort(-stains[0])])
