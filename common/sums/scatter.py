"""How rows vary about their mean, in a few directions and an even remainder."""

from collections.abc import Sequence
from typing import Self

import torch
from torch import Tensor

from fedslide.common.storage.tensor_records import TensorRecord, check_tensor


class Scatter(TensorRecord):
    """A sum of outer products over `count` patients: `directions.T @ directions + remainder * I`."""

    directions: Tensor
    remainder: float
    count: int

    @classmethod
    def cut(cls, residuals: Tensor, rank: int, count: int) -> Self:
        """Keep the leading `rank` directions of `residuals.T @ residuals`, and spread the rest evenly."""
        residuals = residuals.double()
        rows, width = residuals.shape
        if rank and rows > width:
            return cls.of_products(residuals.T @ residuals, rank, count)
        directions = residuals[:0]
        if rank := min(rank, rows):
            directions = torch.linalg.eigh(residuals @ residuals.T).eigenvectors[:, rows - rank :].T @ residuals
        return cls._keeping(directions, float(residuals.norm()) ** 2, count)

    @classmethod
    def of_products(cls, products: Tensor, rank: int, count: int) -> Self:
        """The same, from the `[D, D]` sum of outer products."""
        directions = products[:0]
        if rank:
            values, vectors = torch.linalg.eigh(products)
            directions = (vectors * values.clamp_min(0).sqrt()).T[-rank:]
        return cls._keeping(directions, float(products.trace()), count)

    @classmethod
    def _keeping(cls, directions: Tensor, total: float, count: int) -> Self:
        # The solver's signs are arbitrary. Fixing them makes the result repeatable, and free of patients' order.
        if directions.numel():
            directions *= directions.gather(1, directions.abs().argmax(1, keepdim=True)).sign()
        remainder = (total - float(directions.square().sum())) / max(directions.shape[1], 1)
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
        return (float(self.directions.double().square().sum(0).mean().nan_to_num()) + self.remainder) / self.count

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
