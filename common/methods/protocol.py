"""What a method decides, and what a site gives it to decide with."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import ClassVar, Protocol

from torch import Tensor, nn

from fedslide.common.bags import Bag
from fedslide.common.classifier import Kind, Output
from fedslide.common.settings import Settings


@dataclass(frozen=True)
class Examples:
    """Labelled bags for one step. There may be none."""

    bags: Sequence[Bag]
    labels: Tensor  # [B]
    shares: Tensor  # [classes], how often each class comes from this source; zeros if nothing does
    references: Tensor  # [B, width], the past gradients; zeros where there is none


class Step(Protocol):
    """One optimiser step at a site."""

    @property
    def settings(self) -> Settings: ...

    @property
    def real(self) -> Examples:
        """Sampled regions of some of the stage's own slides."""

    @property
    def patients(self) -> Tensor:
        """`[classes]`: training patients in the whole federation."""

    @property
    def prototypes(self) -> Tensor: ...

    @property
    def aligner(self) -> nn.Module: ...

    def replay(self) -> Examples:
        """BuRo's pseudo-slides: each mixes the regions of one class from the site's buffer."""

    def replay_slides(self) -> Examples:
        """Pseudo-slides that each stay close to one remembered slide."""

    def stand_ins(self, labels: Tensor) -> Examples:
        """Synthetic bags: another centre's for each class in `labels`, and a few of any class."""

    def every_class_and_centre(self) -> tuple[Examples, Examples]:
        """The step's real bags, and some of each class from each centre: real if they are here, else stand-ins."""

    def forward(self, *examples: Examples, described: int = 0) -> Sequence[Output]:
        """Run all the examples through HIT together, and give each one's output."""


class Method:
    """A way to learn. The flags say what the two sides exchange and keep for it."""

    defaults: ClassVar[Settings] = Settings()
    network: ClassVar[Kind | None] = "hit"
    """Any other than HIT classifies by the nearest class mean."""
    trains_network: ClassVar[bool] = True
    has_closed_form: ClassVar[bool] = False
    uses_text: ClassVar[bool] = False
    """The coordinator keeps text prototypes."""
    uses_statistics: ClassVar[bool] = False
    """Sites send cohort statistics, for the closed-form head and for stand-ins."""
    keeps_regions: ClassVar[bool] = False
    """When a batch is sealed, its site offers regions to the replay buffer."""
    rehearses_everywhere: ClassVar[bool] = False
    """Sites without a batch in a stage train too, on their buffers."""
    sees_everything: ClassVar[bool] = False
    """A bound for simulations: all sites' slides of all tasks arrive at one site at once."""

    def loss(self, step: Step) -> Tensor:
        raise NotImplementedError


Methods = Mapping[str, Method]
