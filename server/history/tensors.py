"""The coordinator's records that hold tensors."""

from torch import Tensor

from fedslide.common.storage.tensor_records import TensorRecord
from fedslide.common.sums.protocol import Subtotal, Total
from fedslide.common.sums.statistics import BatchStatistics
from fedslide.common.tasks.task import ClassName


class Checkpoint(TensorRecord):
    """A stage's weights after its newest finished round."""

    round: int
    weights: Tensor
    classes: tuple[ClassName, ...] | None = None
    """The head's rows. None where that was not recorded, and they are the stage's."""


class References(TensorRecord):
    """A batch's class-mean PPGD gradients, under its stage's final weights. They never change."""

    means: Tensor
    release: int = 0
    """Whose weights those were; 0 where that was not recorded."""


class BatchSums(TensorRecord):
    """A batch's subtotals of the bounded sums that heads have asked for, by kind."""

    subtotals: dict[str, tuple[Subtotal, ...]]


class NoisedSums(TensorRecord):
    """What a stage under noise found of its own patients. The first three have an entry for each task."""

    statistics: tuple[BatchStatistics, ...]
    count_noise: float
    references: tuple[Tensor, ...] = ()
    usual_distances: tuple[float, ...] = ()
    spread: Total | None = None
    """Of all those patients: how far their distances are from the usual one."""
    by_class: dict[str, Tensor] = {}
    """The totals of the sums that heads have asked for, by kind."""


class Journalled(TensorRecord):
    """A total of a stage under noise. A stage that resumes reads it back, since asking again would be charged."""

    total: Total
