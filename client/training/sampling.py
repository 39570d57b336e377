"""Drawing a step's examples from the stage's slides and from the replay buffer."""

import math
from collections.abc import Iterator, Sequence

import numpy as np
import torch
from numpy.random import Generator
from torch import Tensor

from fedslide.client.training.buffer import Shelf
from fedslide.common.bags import Bag
from fedslide.common.settings import Settings


def regions_per_bag(typical: float, settings: Settings) -> int:
    """How many regions a step takes from each bag. A share of the bag, so that small foci are seen in large ones."""
    wanted = max(settings.min_regions, settings.region_share * typical)
    return max(1, math.ceil(min(wanted, settings.max_regions, typical)))


def pick(available: int, count: int, rng: Generator, start: int = 0) -> Tensor:
    """`count` indices in random order, which repeat only once all are used. Equal lengths need no padding."""
    order = rng.permutation(available)
    return torch.from_numpy(start + (order[:count] if count <= available else np.resize(order, count)))


def schedule(slides: int, sites: int, settings: Settings, rng: Generator) -> Iterator[list[int]]:
    """Each step's slides. Every slide is seen in every round, so that an update sums over the whole batch."""
    size = min(settings.bags_per_step, slides)
    steps = math.ceil(max(settings.min_steps / sites, settings.local_epochs * slides / settings.bags_per_step))
    epochs = math.ceil(steps * size / max(slides, 1))
    order = [index for _ in range(epochs) for index in rng.permutation(slides).tolist()]
    return (order[step * size : (step + 1) * size] for step in range(steps))


def mixed_slide(shelf: Shelf, regions: int, rng: Generator) -> tuple[Bag, Tensor]:
    return shelf.pseudo_slide(pick(len(shelf), regions, rng))


def remembered_slide(shelf: Shelf, starts: Sequence[int], regions: int, rng: Generator) -> tuple[Bag, Tensor]:
    """One slide's stored regions, and its neighbours' where they are too few.

    Mixing a whole class averages away how its slides differ, which makes replay too easy.
    """
    index = int(rng.integers(len(starts) - 1))
    length = min(max(starts[index + 1] - starts[index], regions // 2), len(shelf))
    return shelf.pseudo_slide(pick(length, regions, rng, start=min(starts[index], len(shelf) - length)))


def slide_starts(shelf: Shelf) -> list[int]:
    """Where each slide's regions begin, and where the last one's end."""
    return [0, *shelf.slides.unique_consecutive(return_counts=True)[1].cumsum(0).tolist()]
