"""Which of a bag's regions a training step sees."""

import math

import numpy as np
from numpy.random import Generator
from numpy.typing import NDArray

from fedslide.common.networks.classifier import Architecture
from fedslide.common.settings import Settings

# Of one bag in a step. It keeps a step on the widest features with patches to a few gigabytes.
MOST_NUMBERS = 1 << 23


def regions_per_bag(typical: float, settings: Settings, architecture: Architecture) -> int:
    """How many regions a step takes from each bag. A share of the bag, so that small foci are seen in large ones."""
    wanted = max(settings.min_regions, settings.region_share * typical)
    return max(
        1, math.ceil(min(wanted, settings.max_regions, typical, MOST_NUMBERS // architecture.numbers_of_a_region))
    )


def pick(available: int, count: int, rng: Generator, start: int = 0) -> NDArray[np.int64]:
    """`count` indices in random order, which repeat only once all are used. Equal lengths need no padding."""
    return start + rng.permutation(available).take(np.arange(count), mode="wrap")
