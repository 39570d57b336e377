"""How rows vary about their mean, in a few directions and an even remainder."""

from collections.abc import Sequence
from typing import Self

import torch
from torch import Tensor

from fedslide.common.storage.tensor_records import TensorRecord, check_tensor

SOLVED_EXACTLY, SPARE_DIRECTIONS, POWER_STEPS = 512, 16, 3


class Scatter(TensorRecord):
    """A sum of outer products over `count` patients: `directions.T @ directions + remainder * I`."""

    directions: Tensor
    remainder: float
    count: int

    @classmethod
    def cut(cls, residuals: Tensor, rank: int, count: int) -> Self:
        """Keep the leading `rank` directions of `residuals.T @ residuals`, and spread the rest evenly."""
        total = energy(residuals)
        if min(residuals.shape) > max(SOLVED_EXACTLY, 4 * (rank + SPARE_DIRECTIONS)) and rank:
            residuals = _projected(residuals, rank + SPARE_DIRECTIONS)
        (rows, width), directions = residuals.shape, residuals[:0]
        if rank := min(rank, rows, width):
            residuals = residuals.double()
            if rows > width:
                values, vectors = torch.linalg.eigh(residuals.T @ residuals)
                directions = (vectors * values.clamp_min(0).sqrt()).T[-rank:]
            else:
                directions = torch.linalg.eigh(residuals @ residuals.T).eigenvectors[:, -rank:].T @ residuals
            # The solver's signs are arbitrary. Fixing them makes the result repeatable, and free of patients' order.
            directions *= directions.gather(1, directions.abs().argmax(1, keepdim=True)).sign()
        remainder = (total - float(directions.square().sum())) / max(width, 1)
        return cls(directions=directions.float(), remainder=max(remainder, 0.0), count=count)

    @classmethod
    def total(cls, parts: Sequence["Scatter"]) -> Self:
        """The exact sum, in no more rows than it has columns."""
        directions = torch.cat([part.directions for part in parts])
        if len(directions) > directions.shape[1]:
            directions = torch.linalg.qr(directions.double(), mode="r").R.float()
        remainder, count = sum(part.remainder for part in parts), sum(part.count for part in parts)
        return cls(directions=directions, remainder=remainder, count=count)

    def check(self, width: int) -> None:
        """For one from the other side of the network. Raises ValueError."""
        check_tensor("a scatter", self.directions, self.directions.numel() // max(width, 1), width)
        if self.remainder < 0 or self.count < 1:
            raise ValueError("a scatter is impossible")

    @property
    def mean_variance(self) -> float:
        """Of one patient, along an average direction."""
        return (energy(self.directions) / max(self.directions.shape[1], 1) + self.remainder) / self.count

    def leading(self, rank: int) -> "Scatter":
        """With orthogonal directions, which do not depend on the order that it was summed in."""
        cut = Scatter.cut(self.directions, rank, self.count)
        return cut.replace(remainder=cut.remainder + self.remainder)

    def draw(self, count: int, generator: torch.Generator) -> Tensor:
        """`[count, D]` from the zero-mean Gaussian that has this scatter."""
        rank, width = self.directions.shape
        along = self.directions.new_empty(count, rank).normal_(generator=generator)
        around = self.directions.new_empty(count, width).normal_(generator=generator)
        return around.addmm_(along, self.directions, alpha=self.count**-0.5, beta=(self.remainder / self.count) ** 0.5)


def energy(rows: Tensor) -> float:
    """The sum of all the squares."""
    return float(torch.linalg.vector_norm(rows, dim=1).double().square().sum())


def _projected(rows: Tensor, count: int) -> Tensor:
    """`count` rows with nearly the same leading directions, by subspace iteration (Halko et al., 2011).

    `torch.svd_lowrank` would draw from the global generator, and on whichever side is shorter.
    """
    found = torch.randn(count, rows.shape[1], generator=torch.Generator().manual_seed(0), dtype=rows.dtype)
    for _ in range(POWER_STEPS):
        found = torch.linalg.qr(rows @ found.T).Q.T @ rows
    return found


class Precision:
    """The inverse of a shrunken covariance, by the Woodbury identity."""

    def __init__(self, scatter: Scatter, shrinkage: float) -> None:
        self._directions, self._count = scatter.directions.double(), scatter.count
        self._ridge = max(scatter.remainder + shrinkage * scatter.mean_variance * scatter.count, 1e-6)
        inner = self._directions @ self._directions.T
        self._factor = torch.linalg.cholesky(inner + self._ridge * torch.eye(len(inner), dtype=torch.float64))

    def __call__(self, rows: Tensor) -> Tensor:
        explained = torch.cholesky_solve(self._directions @ rows.T, self._factor).T @ self._directions
        return (rows - explained) * (self._count / self._ridge)

    def trace(self) -> float:
        rank, width = self._directions.shape
        return self._count * ((width - rank) / self._ridge + float(torch.cholesky_inverse(self._factor).trace()))
