"""How far a slide is from all that a model has learned, from the cohort statistics of slides' mean rows."""

import math
from collections.abc import Sequence
from typing import Self

import torch
from torch import Tensor

from fedslide.common.statistics import Scatter
from fedslide.common.tensor_records import TensorRecord

SHRINKAGE = 0.1
MOST_DIRECTIONS = 128


class TaskShape(TensorRecord):
    """A Gaussian about each class of a task. Tasks vary in ways and by amounts of their own, so they share nothing."""

    task: str
    means: Tensor  # [classes, D]
    directions: Tensor  # [rank, D]; a residual's squared length along them is explained by the task's own variation
    usual: float
    """The log squared distance of a usual slide."""

    @classmethod
    def of(cls, task: str, means: Tensor, scatter: Scatter) -> Self:
        """`usual` is what the Gaussians expect, until sites have said what their patients give."""
        cut = scatter.leading(MOST_DIRECTIONS)
        lengths, remainder, width = cut.directions.square().sum(1), cut.remainder, means.shape[1]
        ridge = max(remainder + SHRINKAGE * (float(lengths.sum()) / width + remainder), 1e-9)
        expected = float(((lengths + remainder) * ridge / (lengths + ridge)).sum()) + (width - len(lengths)) * remainder
        directions = cut.directions / (lengths[:, None] + ridge).sqrt()
        return cls(task=task, means=means, directions=directions, usual=math.log(max(expected, 1e-9) / scatter.count))

    def distance(self, slide_means: Tensor) -> Tensor:
        """`[B]`: the log of the squared Mahalanobis distance to the nearest class, relative to a usual slide's."""
        residuals = slide_means[:, None] - self.means
        unexplained = residuals.square().sum(2) - (residuals @ self.directions.T).square().sum(2)
        return unexplained.amin(1).clamp_min(1e-9).log() - self.usual


def distances(shapes: Sequence[TaskShape], slide_means: Tensor) -> Tensor:
    """`[B, tasks]`."""
    return torch.stack([shape.distance(slide_means) for shape in shapes], 1)
