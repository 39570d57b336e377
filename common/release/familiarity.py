"""How far a slide is from all that a model has learned, from the cohort statistics."""

import math
from collections.abc import Iterable, Sequence
from typing import Self

import torch
from torch import Tensor

from fedslide.common.bags import Bag, in_groups
from fedslide.common.storage.tensor_records import TensorRecord
from fedslide.common.sums.scatter import Scatter

SHRINKAGE = 0.1
MOST_DIRECTIONS = 128
MOST_REGIONS = 256
WITHIN_WEIGHT = 0.5
# A bag is foreign if it has under this share of what a task's slides have in common, by so many standard deviations.
LEAST_SHARED, STANDARD_DEVIATIONS = 0.3, 4.5
# Against a usual squared distance. Features that were centred have less in common than this.
LEAST_IN_COMMON = 0.1
FOREIGN = 4.0


class TaskShape(TensorRecord):
    """A Gaussian of regions about each class of a task. Each task varies in its own ways, so tasks share nothing."""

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

    def unexplained(self, residuals: Tensor) -> Tensor:
        return residuals.square().sum(-1) - (residuals @ self.directions.T).square_().sum(-1)

    def is_foreign(self, rows: Tensor) -> Tensor:
        """Of bags' mean rows. Noise, or another encoder's features, can lie near a Gaussian that is vague enough."""
        centre, usual = self.means.mean(0), math.exp(self.usual)
        common = self.unexplained(centre)
        shared = (self.unexplained(rows) + common - self.unexplained(rows - centre)) / 2
        least = (LEAST_SHARED * common).minimum(common - STANDARD_DEVIATIONS * (common * usual / len(centre)).sqrt())
        return (shared < least) & (common > LEAST_IN_COMMON * usual)


def distances(shapes: Sequence[TaskShape], bags: Iterable[Bag]) -> Tensor:
    """`[B, tasks]`: a log, less a usual slide's, of the squared Mahalanobis distances of a bag's mean from the task's
    nearest class and of its regions from that mean.

    The bag's mean alone would not do: rows of noise average to a point in the middle of all the classes.
    """
    return torch.cat([_of_group(shapes, group) for group in in_groups(bags)])


def _of_group(shapes: Sequence[TaskShape], bags: Sequence[Bag]) -> Tensor:
    samples = [bag.regions[:: -(-len(bag) // MOST_REGIONS)] for bag in bags]
    sizes = torch.tensor([len(rows) for rows in samples])
    owners = torch.arange(len(bags)).repeat_interleave(sizes)
    centres = torch.stack([rows.mean(0) for rows in samples])
    residuals, found = torch.cat(samples) - centres[owners], []
    for shape in shapes:
        within = torch.zeros(len(bags)).index_add_(0, owners, shape.unexplained(residuals)) / sizes
        between = shape.unexplained(centres[:, None] - shape.means).amin(1)
        far = (WITHIN_WEIGHT * within + between).clamp_min(1e-9).log() - shape.usual
        found.append(far.where(~shape.is_foreign(centres), far.clamp_min(FOREIGN)))
    return torch.stack(found, 1)
