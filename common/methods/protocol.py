"""What a method decides, and what a site gives it to decide with."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import ClassVar, Protocol, TypeVar

from numpy.random import Generator
from torch import Tensor, nn

from fedslide.common.bags import Bag
from fedslide.common.heads.closed_form import ClosedFormHead
from fedslide.common.heads.linear import LinearHead
from fedslide.common.heads.network import NetworkHead
from fedslide.common.heads.protocol import Head
from fedslide.common.methods.class_buffer import ClassBuffer
from fedslide.common.methods.supplies import Supply
from fedslide.common.networks.classifier import Classifier, Output
from fedslide.common.settings import Settings
from fedslide.common.storage.tensor_records import TensorRecord

K = TypeVar("K", bound=TensorRecord)


@dataclass(frozen=True)
class Examples:
    """Labelled bags for one step. There may be none."""

    bags: Sequence[Bag]
    labels: Tensor  # [B]
    classes: Sequence[int]  # the distinct labels, which can be read without waiting for a GPU
    shares: Tensor  # [classes], how often each class comes from this source; zeros if nothing does
    references: Tensor  # [B, width], the past gradients; zeros where there is none


class Kept(Protocol):
    def __call__(self, kind: type[K], /) -> K | None:
        """The record of this kind that `keep` last gave at this site."""


class Step(Protocol):
    """One optimiser step at a site."""

    settings: Settings
    rng: Generator
    network: Classifier
    aligner: nn.Module
    prototypes: Tensor
    patients: Tensor
    """`[classes]`: training patients in the whole federation."""
    kept: Kept

    @property
    def real(self) -> Examples:
        """Sampled regions of some of the stage's own slides."""

    @property
    def drift(self) -> Tensor:
        """How far this round has moved the weights, as one vector."""

    def sampled(self, bags: Sequence[Bag], labels: Sequence[int]) -> Examples:
        """Regions of any whole bags, sampled as the real ones are."""

    def replay(self) -> Examples:
        """BuRo's pseudo-slides: each mixes the regions of one class from the site's buffer."""

    def replay_slides(self) -> Examples:
        """Pseudo-slides that each stay close to one remembered slide."""

    def stand_ins(self, classes: Sequence[int]) -> Examples:
        """Synthetic bags: another centre's for each of `classes`, and a few of any class."""

    def every_class_and_centre(self) -> tuple[Examples, Examples]:
        """The step's real bags, and some of each class from each centre: real if they are here, else stand-ins."""

    def forward(self, *examples: Examples, described: int = 0, asynchronous: bool = False) -> Sequence[Output]:
        """Run all the examples through the network at once, and give each one's output. See `Pass`."""

    def gradient(self, loss: Tensor) -> Tensor:
        """Of all the weights, as one vector."""


@dataclass(frozen=True)
class Lesson:
    """A site's training slides of one stage, at the last moment that they can be read."""

    settings: Settings
    rng: Generator
    network: Classifier
    labels: Sequence[int]
    bag: Callable[[int], Bag]
    """The whole bag that goes with a label's index."""
    kept: Kept


class Buffer:
    """What a site keeps of slides that a release seals. This one keeps nothing. None of it leaves the site."""

    def restock(
        self, stored: Iterable[ClassBuffer], offered: Iterable[ClassBuffer], capacity: int
    ) -> list[ClassBuffer]:
        """The regions for `Step.replay`, after each sealed slide has offered some."""
        return []

    def keep(self, lesson: Lesson) -> TensorRecord | None:
        """A record for `Step.kept`."""
        return None

    def keep_early(self, lesson: Lesson) -> TensorRecord | None:
        """The same before a stage's rounds, for them alone. The lesson's network is untrained."""
        return None


class Method:
    """A way to learn: a network, heads, a loss with what the coordinator supplies for it, and a buffer."""

    defaults: ClassVar[Settings] = Settings()
    when_pooled: ClassVar[dict[str, float]] = {}
    """Changes to the defaults in a pooled simulation, where a round has many more steps in a row."""
    network: str = "hit"
    heads: Sequence[type[Head]] = (NetworkHead,)
    supplies: Sequence[Supply] = ()
    buffer: Buffer = Buffer()

    def heads_under_noise(self) -> Sequence[type[Head]]:
        """Those that it fits where a site asks for noise, or none if it cannot bound a patient's part.

        The closed-form head needs each site's own scatter, so the linear one takes its place.
        """
        if any(issubclass(head, NetworkHead) for head in self.heads) and not self.has_bounded_network():
            return ()
        return [LinearHead if head is ClosedFormHead else head for head in self.heads]

    def has_bounded_network(self) -> bool:
        """Whether its network can do without local steps: it has no weights, or its loss can run on stand-ins alone."""
        return False

    def loss(self, step: Step) -> Tensor:
        raise NotImplementedError

    def gradient(self, step: Step) -> Tensor:
        return step.gradient(self.loss(step))

    def keep(self, lesson: Lesson) -> TensorRecord | None:
        """What the site stores when a release seals its slides."""
        return self.buffer.keep(lesson)

    def rehearsal_share(self, settings: Settings) -> float:
        """The share of the average that goes by earlier stages' patients. With any, their sites train too."""
        return 0

    def first_weights(self, last: Tensor) -> Tensor | None:
        """What a stage starts from, given the last stage's weights. None is untrained."""
        return last


Methods = Mapping[str, Method]
UNBOUNDED = "cannot bound one patient's part in what its sites send, and so cannot run under noise"
