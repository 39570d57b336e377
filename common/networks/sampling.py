"""Which of a bag's regions a training step sees."""

import math

import numpy as np
import torch
from numpy.random import Generator
from torch import Tensor

from fedslide.common.settings import Settings


def regions_per_bag(typical: float, settings: Settings) -> int:
    """How many regions a step takes from each bag. A share of the bag, so that small foci are seen in large ones."""
    wanted = max(settings.min_regions, settings.region_share * typical)
    return max(1, math.ceil(min(wanted, settings.max_regions, typical)))


def pick(available: int, count: int, rng: Generator, start: int = 0) -> Tensor:
    """`count` indices in random order, which repeat only once all are used. Equal lengths need no padding."""
    order = rng.permutation(available)
    return torch.from_numpy(start + (order[:count] if count <= available else np.resize(order, count)))
