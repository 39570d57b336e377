"""The sketch: a bag's fixed descriptor, made of random features."""

import hashlib
from collections.abc import Iterable, Iterator
from functools import lru_cache

import torch
from torch import Tensor
from torch.nn.functional import pad

from fedslide.common.bags import Bag
from fedslide.common.runtime.devices import sent
from fedslide.common.runtime.seeds import derive_seed
from fedslide.common.storage.tensor_records import TensorRecord, check_tensor

SKETCH_WIDTH = 4096
SKETCH_POWER = 0.2
ROWS_AT_ONCE_ON_CPU, ROWS_AT_ONCE_ON_GPU = 128, 8192
WIDEST_DENSE, GROUPS = 768, 32


class FactoredMatrix(TensorRecord):
    """`[D, 4096]` unit directions as a product of two sparse factors, which is far less work to apply.

    A rotation deals each row out to orthogonal groups of features, and each group has directions of its own.
    """

    width: int
    rotation: Tensor  # [groups, groups]
    blocks: Tensor  # [groups, D / groups, 4096 / groups]

    @property
    def shape(self) -> tuple[int, int]:
        return self.width, SKETCH_WIDTH

    @property
    def device(self) -> torch.device:
        return self.blocks.device

    def __rmatmul__(self, rows: Tensor) -> Tensor:
        size = self.blocks.shape[1]
        padded = pad(rows, (0, short)) if (short := GROUPS * size - self.width) else rows
        dealt = (self.rotation @ padded.reshape(-1, GROUPS).T).view(GROUPS, -1, size)
        return (dealt @ self.blocks).transpose(0, 1).reshape(*rows.shape[:-1], SKETCH_WIDTH)


Directions = Tensor | FactoredMatrix


@lru_cache(maxsize=1)  # A study of centres asks dozens of times.
def sketch_matrix(width: int, seed: int) -> Directions:
    """`[D, 4096]` random unit directions."""
    generator = torch.Generator().manual_seed(derive_seed(seed, "sketch"))
    if width <= WIDEST_DENSE:
        return _spread_evenly(width, SKETCH_WIDTH, generator)
    blocks = [_spread_evenly(-(-width // GROUPS), SKETCH_WIDTH // GROUPS, generator) for _ in range(GROUPS)]
    return FactoredMatrix(width=width, rotation=_spread_evenly(GROUPS, GROUPS, generator), blocks=torch.stack(blocks))


def _spread_evenly(width: int, count: int, generator: torch.Generator) -> Tensor:
    """`[width, count]`. Orthogonal blocks cover the space more evenly than independent draws."""
    shape = (-(-count // width), width, min(width, count))
    blocks = torch.linalg.qr(torch.randn(shape, generator=generator, dtype=torch.float64)).Q
    return torch.cat(list(blocks), 1)[:, :count].float().contiguous()


def check_directions(matrix: Directions, features: int, count: int = SKETCH_WIDTH) -> None:
    """For a matrix from a file or a message. Raises ValueError."""
    if isinstance(matrix, Tensor):
        check_tensor("the sketch's matrix", matrix, features, count)
        errors = matrix.norm(dim=0) - 1
    else:
        if matrix.width != features:
            raise ValueError("the sketch's matrix is for other features")
        check_tensor("the sketch's matrix", matrix.rotation, GROUPS, GROUPS)
        check_tensor("the sketch's matrix", matrix.blocks, GROUPS, -(-features // GROUPS), count // GROUPS)
        errors = matrix.rotation.norm(dim=1)[:, None] * matrix.blocks.norm(dim=1) - 1
    # Long directions would single patients out.
    if (errors.abs() > 1e-2).any():
        raise ValueError("the sketch's directions are not of unit length")


def fingerprint(matrix: Directions) -> bytes:
    """Sketches are remembered under it."""
    return hashlib.sha256(matrix.cpu().numpy().tobytes() if isinstance(matrix, Tensor) else matrix.to_bytes()).digest()


def sketch(regions: Tensor, matrix: Directions) -> Tensor:
    """A bag's descriptor: the fifth root of the mean, over `regions [..., N, D]`, of squared random ReLU features.

    Squaring lets a minority of regions count, and the root evens out the variance from class to class.
    """
    first, *others = (features.sum(-2) for features in random_features(regions, matrix))
    return sum(others, first).div_(regions.shape[-2]).pow_(SKETCH_POWER)


def random_features(regions: Tensor, matrix: Directions) -> Iterator[Tensor]:
    """`[rows, 4096]`, a piece of the bag at a time."""
    pieces = regions.split(ROWS_AT_ONCE_ON_CPU if regions.is_cpu else ROWS_AT_ONCE_ON_GPU, -2)
    return ((rows @ matrix).relu_().square_() for rows in pieces)


def sketches_of(bags: Iterable[Bag], matrix: Directions) -> Tensor:
    """`[B, 4096]`, on the CPU."""
    return torch.stack([sketch(sent(bag.regions, matrix.device), matrix) for bag in bags]).cpu()
