"""The sketch: a bag's fixed descriptor, made of random features."""

from collections.abc import Iterable, Iterator
from functools import lru_cache

import torch
from torch import Tensor

from fedslide.common.bags import Bag
from fedslide.common.runtime.seeds import derive_seed

SKETCH_WIDTH = 4096
SKETCH_POWER = 0.2
ROWS_AT_ONCE = 1024


@lru_cache(maxsize=1)  # Seconds of work for wide features, and a study of centres asks dozens of times.
def sketch_matrix(width: int, seed: int) -> Tensor:
    """`[D, 4096]` random unit directions. Orthogonal blocks cover the space more evenly than independent draws."""
    generator = torch.Generator().manual_seed(derive_seed(seed, "sketch"))
    shape = (-(-SKETCH_WIDTH // width), width, min(width, SKETCH_WIDTH))
    blocks = torch.linalg.qr(torch.randn(shape, generator=generator, dtype=torch.float64)).Q
    return torch.cat(list(blocks), 1)[:, :SKETCH_WIDTH].float().contiguous()


def sketch(regions: Tensor, matrix: Tensor) -> Tensor:
    """A bag's descriptor: the fifth root of the mean, over `regions [..., N, D]`, of squared random ReLU features.

    Squaring lets a minority of regions count, and the root evens out the variance from class to class.
    """
    total = torch.stack([features.sum(-2) for features in random_features(regions, matrix)]).sum(0)
    return (total / regions.shape[-2]).pow_(SKETCH_POWER)


def random_features(regions: Tensor, matrix: Tensor) -> Iterator[Tensor]:
    """`[rows, 4096]`, a piece of the bag at a time."""
    return ((rows @ matrix).relu_().square_() for rows in regions.split(ROWS_AT_ONCE, -2))


def sketches_of(bags: Iterable[Bag], matrix: Tensor) -> Tensor:
    """`[B, 4096]`, on the CPU."""
    return torch.stack([sketch(bag.regions.to(matrix.device), matrix) for bag in bags]).cpu()
