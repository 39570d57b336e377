"""The interface of a network: a bag to a slide embedding, under a linear layer that grows."""

from collections.abc import Sequence
from typing import ClassVar, NamedTuple

import torch
from pydantic import Field
from torch import Tensor, nn
from torch.nn import functional

from fedslide.common.bags import Stack
from fedslide.common.encoders.feature_spec import FeatureSpec
from fedslide.common.runtime import limits
from fedslide.common.runtime.seeds import derive_seed
from fedslide.common.storage.records import Record
from fedslide.common.tasks.task import ClassName

MAX_WIDTH = 384
MIN_WIDTH = 32


class Architecture(Record):
    kind: str = "hit"
    features: int = Field(gt=0)
    patches: int = Field(ge=0)
    width: int = Field(gt=0, le=limits.FEATURE_WIDTH)
    centre: tuple[float, ...] = ()
    gain: float = Field(default=1, gt=0)
    """Features that hardly vary enter as `(rows - centre) * gain`."""

    @property
    def numbers_of_a_region(self) -> int:
        return self.features * (1 + self.patches)


class Pass(NamedTuple):
    """What a forward pass is wanted for."""

    described: int = 0
    """Give the features of each bag's first so many regions."""
    traced_share: float = 1
    """The share of each bag's regions that sends gradients through the patch branch."""
    asynchronous: bool = False
    """As in ConSlide: labels do not train the patch branch, and `mismatch` is given to train it."""
    emphasis: Tensor | None = None
    """`[B, N]`: scales what each region passes on. Its gradient at one is the region's part in the answer."""


PLAIN = Pass()


class Output(NamedTuple):
    logits: Tensor  # [B, classes]
    slides: Tensor  # [B, width], the slide embeddings h
    regions: Tensor  # [B, described, width], the region features z
    mismatch: Tensor  # [B], ConSlide's cross-scale loss; zeros unless the pass is asynchronous and has patches


class Classifier(nn.Module):
    """A subclass gives `pool`, or else a whole `forward`."""

    needs_only_the_mean: ClassVar[bool] = False
    """A bag's mean row gives what the bag would, so training samples no regions."""

    def __init__(self, architecture: Architecture, classes: int) -> None:
        super().__init__()
        self.architecture = architecture
        self.head_weight = nn.Parameter(torch.zeros(classes, architecture.width))
        self.head_bias = nn.Parameter(torch.zeros(classes))
        self.centre: Tensor
        self.register_buffer("centre", torch.tensor(architecture.centre), persistent=False)

    @classmethod
    def sizes(cls, spec: FeatureSpec, width: int | None) -> tuple[int, int]:
        """Its width, given any that the user set, and the patches to a region that it reads."""
        return width or max(MIN_WIDTH, min(MAX_WIDTH, spec.width // 4 * 2)), 0

    def pool(self, regions: Tensor, present: Tensor) -> Tensor:
        """`[B, N, D]` to slide embeddings `[B, width]`. `present [B, N]` is false for padding."""
        raise NotImplementedError

    def forward(self, stack: Stack, wanted: Pass = PLAIN) -> Output:
        """Where a network has no features of regions, the slide embedding stands for them."""
        regions, present = self.magnified(stack.regions), stack.present
        slides = self.pool(
            regions if wanted.emphasis is None else regions * wanted.emphasis[..., None],
            regions.new_ones(regions.shape[:2], dtype=torch.bool) if present is None else present,
        )
        return self.output(slides, slides[:, None])

    def last_norm(self) -> nn.LayerNorm | None:
        """One whose output is the slide embedding. Under noise, sites train it along with the last layer."""
        return None

    def magnified(self, rows: Tensor) -> Tensor:
        return (rows - self.centre) * self.architecture.gain if self.architecture.centre else rows

    def logits(self, slides: Tensor) -> Tensor:
        return functional.linear(slides, self.head_weight, self.head_bias)

    def output(self, slides: Tensor, regions: Tensor, mismatch: Tensor | None = None) -> Output:
        return Output(
            self.logits(slides), slides, regions, slides.new_zeros(len(slides)) if mismatch is None else mismatch
        )

    def keep_rows(self, rows: list[int]) -> None:
        self.head_weight, self.head_bias = (
            nn.Parameter(self.head_weight.data[rows]),
            nn.Parameter(self.head_bias.data[rows]),
        )

    def grow(self, classes: Sequence[ClassName], seed: int) -> None:
        """Add a head row for each new class. A row depends on the seed and the class's name alone."""
        width = self.architecture.width
        rows = torch.zeros(len(classes), width)
        for row, name in zip(rows, classes, strict=True):
            row.normal_(
                std=0.5 / width**0.5, generator=torch.Generator().manual_seed(derive_seed(seed, "head", *name.key))
            )
        self.head_weight = nn.Parameter(torch.cat([self.head_weight.data, rows.to(self.head_weight.device)]))
        self.head_bias = nn.Parameter(functional.pad(self.head_bias.data, (0, len(classes))))
