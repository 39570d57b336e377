"""A slide's features, alone and stacked with other slides'."""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from fedslide.common.runtime.devices import sent

NUMBERS_AT_ONCE = 1 << 21
# Attention costs the square of the regions, so those of a long bag attend to one another in parts.
LONG_BAG, REGIONS_OF_A_PART = 1024, 256


def parts_of(regions: int) -> int:
    return math.ceil(regions / REGIONS_OF_A_PART) if regions > LONG_BAG else 1


def scale_rows(rows: Tensor, lengths: Tensor | None = None, out: Tensor | None = None) -> Tensor:
    """Rows enter every model at unit length times sqrt(D), so that their entries are of order one."""
    lengths = torch.linalg.vector_norm(rows, dim=-1, keepdim=True) if lengths is None else lengths
    return torch.div(rows, lengths.clamp_min(1e-12), out=out).mul_(rows.shape[-1] ** 0.5)


@dataclass(frozen=True)
class Bag:
    """Scaled rows: `regions [N, D]` and, where the slide has them, `patches [N, k*k, D]`."""

    regions: Tensor
    patches: Tensor | None = None

    def __len__(self) -> int:
        return self.regions.shape[0]

    def select(self, rows: Tensor | NDArray[np.int64]) -> "Bag":
        rows = sent(torch.as_tensor(rows), self.regions.device)
        return Bag(
            self.regions.index_select(0, rows), None if self.patches is None else self.patches.index_select(0, rows)
        )

    def to(self, device: torch.device) -> "Bag":
        if self.regions.device == device:
            return self
        return Bag(sent(self.regions, device), None if self.patches is None else sent(self.patches, device))

    @property
    def numbers(self) -> int:
        return self.regions.numel() + (0 if self.patches is None else self.patches.numel())


@dataclass(frozen=True)
class EvenBags(Sequence[Bag]):
    """Bags of one length, drawn together as `regions [B, N, D]` and `patches [B, N, k*k, D]`."""

    regions: Tensor
    patches: Tensor | None = None

    def __len__(self) -> int:
        return self.regions.shape[0]

    def __getitem__(self, index: Any) -> Any:
        kind = EvenBags if isinstance(index, slice) else Bag
        return kind(self.regions[index], None if self.patches is None else self.patches[index])

    def with_patches_where(self, wanted: Sequence[bool]) -> Sequence[Bag]:
        """The bags, of which the others lose their patches."""
        if self.patches is None or all(wanted):
            return self
        return [bag if keeps else Bag(bag.regions) for bag, keeps in zip(self, wanted, strict=True)]


@dataclass(frozen=True)
class Stack:
    """Several bags as `regions [B, N, D]` and `patches [B, N, k*k, D]`."""

    regions: Tensor
    patches: Tensor | None = None
    present: Tensor | None = None
    """`[B, N]`, false for padding. None when all bags are N long."""
    with_patches: Tensor | None = None
    """`[B]`, false for bags that skip the patch branch. None when all are alike."""

    @classmethod
    def of(cls, bags: Sequence[Bag], device: torch.device) -> Self:
        if isinstance(bags, EvenBags):
            return cls(sent(bags.regions, device), None if bags.patches is None else sent(bags.patches, device))
        lengths = [len(bag) for bag in bags]
        present = None if len(set(lengths)) == 1 else torch.arange(max(lengths)) < torch.tensor(lengths)[:, None]
        stack = torch.stack if present is None else partial(pad_sequence, batch_first=True)
        regions = stack([bag.regions for bag in bags])
        grids = [bag.patches for bag in bags if bag.patches is not None]
        patches = with_patches = None
        if grids:
            blank = grids[0].new_zeros(1, *grids[0].shape[1:])
            filled = [blank.expand(len(bag), -1, -1) if bag.patches is None else bag.patches for bag in bags]
            patches = stack(filled)
            if len(grids) < len(bags):
                with_patches = torch.tensor([bag.patches is not None for bag in bags])
        optional = (None if part is None else sent(part, device) for part in (patches, present, with_patches))
        return cls(sent(regions, device), *optional)

    @classmethod
    def joined(cls, sources: Sequence[Sequence[Bag]], device: torch.device) -> Self:
        """A copy of all their bags. Sources that are alike, as they usually are, are never taken apart."""
        stacks = [cls.of(bags, device) for bags in sources if bags]
        is_ragged = any(stack.present is not None or stack.with_patches is not None for stack in stacks)
        if is_ragged or len({(stack.regions.shape[1], stack.patches is None) for stack in stacks}) > 1:
            return cls.of([bag for bags in sources for bag in bags], device)
        grids = [stack.patches for stack in stacks if stack.patches is not None]
        return cls(torch.cat([stack.regions for stack in stacks]), torch.cat(grids) if grids else None)

    def shift(self, spread: float, generator: torch.Generator) -> None:
        """In place: one random shift for all of a bag's rows, as a change of stain or scanner would give."""
        if spread:
            shift = self.regions.new_empty(len(self.regions), 1, self.regions.shape[2])
            self.regions.add_(shift.normal_(0, spread, generator=generator))
            if self.patches is not None:
                self.patches.add_(shift[:, None])


def in_groups(bags: Iterable[Bag]) -> Iterator[list[Bag]]:
    """Consecutive bags in groups that are small enough to stack, padding included. A long bag stands alone."""
    group: list[Bag] = []
    largest = 0
    for bag in bags:
        size = NUMBERS_AT_ONCE if len(bag) > LONG_BAG else bag.numbers
        if group and max(largest, size) * (len(group) + 1) > NUMBERS_AT_ONCE:
            yield group
            group, largest = [], 0
        group.append(bag)
        largest = max(largest, size)
    if group:
        yield group
