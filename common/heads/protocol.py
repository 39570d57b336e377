"""The interface of a head, and what it is given to fit itself from."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Protocol, Self, TypeVar

import torch
from torch import Tensor

from fedslide.common.bags import Bag
from fedslide.common.encoders.feature_spec import FeatureSpec
from fedslide.common.networks.classifier import Architecture
from fedslide.common.networks.table import Network
from fedslide.common.runtime.errors import InputError
from fedslide.common.settings import Settings
from fedslide.common.storage.tensor_records import Kinded, TensorRecord
from fedslide.common.sums.batches import BatchName
from fedslide.common.sums.protocol import AnySum, Sum, Total
from fedslide.common.sums.statistics import BatchStatistics
from fedslide.common.tasks.task import ClassName

R = TypeVar("R", bound=TensorRecord)
H = TypeVar("H", bound="Head")


class Fitting(Protocol):
    """The coordinator, in a stage."""

    classes: Sequence[ClassName]
    spec: FeatureSpec
    settings: Settings
    seed: int

    def once(self, kind: type[R], make: Callable[[], R]) -> R:
        """A record that is made once, and holds for the federation's life."""

    def class_means(self, kind: type[Sum]) -> Tensor:
        """`[classes, *shape]`: the mean over every patient so far, of a sum by class that the head has asked for."""

    def statistics(self) -> Mapping[BatchName, BatchStatistics]:
        """Of every batch so far, if anything has asked for them."""

    def prototypes(self) -> Tensor:
        """`[classes + negatives, T]` unit text prototypes."""

    def architecture(self) -> Architecture:
        """That of the method's network."""

    def train(self) -> Network:
        """Run the method's rounds at the sites."""

    def class_embeddings(self, head: "Head") -> Tensor:
        """`[classes, width]`: the sums over every patient so far, under a head that has a network."""


class NoisedFitting(Fitting, Protocol):
    """The coordinator, in a stage under noise. Its statistics and counts are noised ones."""

    patients: Tensor
    """`[classes]`: the training patients so far."""
    newcomers: Tensor
    """`[classes]`: those for whom this is the first stage under noise."""
    count_noise: float
    """The standard deviation of a class's count."""

    def earlier(self, kind: type[H]) -> H | None:
        """The last release's head of that kind."""

    def total(self, wanted: Sum, share: float, rehearsed: float = 0) -> Total:
        """Over the stage's patients, for that much of a head's `budget_share`.

        With `rehearsed`, earlier patients take part too, for that share of what they may spend in this stage.
        """


@dataclass(frozen=True)
class Shots:
    """A hospital's own few labelled slides, to adapt a head to."""

    bags: Sequence[Callable[[], Bag]]
    truth: Sequence[int]
    labels: Tensor
    """The classes that have slides."""
    descriptors: Sequence[Tensor]
    """For each of those, its patients' under this head."""
    kin: Tensor
    """`[new classes, old classes]`: a class that no site could teach starts as the average of its task's others."""
    device: torch.device

    def extended(self, rows: Tensor) -> Tensor:
        return torch.cat([rows, self.kin @ rows])


class Head(Kinded):
    """A model's part that scores a bag. Its fields are what is saved."""

    usual_share: ClassVar[float] = 0.5
    """Its weight among other heads, until validation patients say otherwise."""
    budget_share: ClassVar[float] = 0.1
    """Under noise, what its sums cost a patient, relative to the stage's other parts."""
    describes_apart: ClassVar[bool] = False
    """Whether a bag's descriptor is the same to the bit, whatever bags come with it. It is then worked out once."""

    @classmethod
    def sums(cls, stage: Fitting) -> Sequence[AnySum[Any]]:
        """What it needs of each batch. A site is asked once for each."""
        return ()

    @classmethod
    def fit(cls, stage: Fitting) -> Self:
        raise NotImplementedError

    @property
    def name(self) -> str:
        """In a simulation's results."""
        return self.kind

    def describe(self, bags: Iterable[Bag]) -> Tensor:
        """`[B, width]` on the CPU: all the work that is done on whole bags."""
        raise NotImplementedError

    def describer(self) -> bytes:
        """What descriptors depend on. They are remembered for as long as it stays the same."""
        return self.to_bytes()

    def scores(self, descriptors: Tensor) -> Tensor:
        """`[B, classes]`: log-probabilities, up to a term that is the same for all classes."""
        raise NotImplementedError

    def relevance(self, bag: Bag, descriptor: Tensor, slopes: Tensor) -> Tensor:
        """`[N]`: the slope of `scores @ slopes` in each region's weight."""
        raise NotImplementedError

    def fits(self, classes: int, features: int) -> bool:
        """Whether it has the shapes for these. One that was read from a file or a message may not."""
        return self.scores(self.describe([Bag(torch.ones(1, features))])).shape == (1, classes)

    def to_share(self) -> Self:
        """Without any one site's statistics, and scoring the same."""
        return self

    def to_score(self) -> Self:
        """Without anything that serves only to adapt it."""
        return self

    def adapted(self, shots: Shots) -> tuple[Self, float]:
        """With the least share of the fusion that it has earned by that."""
        if len(shots.kin):
            raise InputError(f"This model's {self.kind} head cannot learn a new class. Leave those slides out.")
        return self, 0
