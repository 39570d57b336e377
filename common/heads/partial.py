"""Closed-form heads that know only some of a model's classes: a site's own, and one from before there was noise."""

from typing import Self

import torch
from torch import Tensor
from torch.nn.functional import pad

from fedslide.common.bags import Bag
from fedslide.common.heads.closed_form import ClosedFormHead
from fedslide.common.heads.protocol import Shots

LOWEST_SCORE = -12.0


class PartialHead(ClosedFormHead):
    rows: tuple[int, ...]
    """The model's classes that it knows."""
    elsewhere: Tensor  # [classes]
    """Its scores for the others, where its best class has 0."""

    def spread(self, own: Tensor) -> Tensor:
        """From scores of its own classes to those of all."""
        behind = (own - own.amax(-1, keepdim=True)).clamp_min(LOWEST_SCORE)
        return self.elsewhere.expand(len(own), -1).index_copy(1, torch.tensor(self.rows), behind)

    def scores(self, descriptors: Tensor) -> Tensor:
        return self.spread(super().scores(descriptors))

    def relevance(self, bag: Bag, descriptor: Tensor, slopes: Tensor) -> Tensor:
        own = super().scores(descriptor[None]).requires_grad_()
        (slope,) = torch.autograd.grad(self.spread(own)[0] @ slopes, own)
        return super().relevance(bag, descriptor, slope[0])

    def fits(self, classes: int, features: int) -> bool:
        has_rows = len(set(self.rows).intersection(range(classes))) == len(self.rows)
        return (
            (self.elsewhere.dtype, *self.elsewhere.shape) == (torch.float32, classes)
            and has_rows
            and super().fits(len(self.rows), features)
        )

    def adapted(self, shots: Shots) -> tuple[Self, float]:
        return self.replace(elsewhere=pad(self.elsewhere, (0, len(shots.kin)))), 0


class HomeHead(PartialHead):
    kind = "home"


class InheritedHead(PartialHead):
    """It keeps what was learned without noise: it chooses among its classes, and leaves new ones to other heads."""

    kind, usual_share, budget_share = "inherited", 1.2, 0
