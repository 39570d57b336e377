"""A release made ready on a device."""

from collections.abc import Iterable, Sequence

import torch
from torch import Tensor

from fedslide.common.bags import Bag
from fedslide.common.questions.table import SUBTYPE
from fedslide.common.release.model import Model


class Scorer:
    def __init__(self, model: Model, device: torch.device) -> None:
        self.model, self.question = model, SUBTYPE(model.classes)
        self.heads = [head.to(device) for head in model.heads]

    def describe(self, bags: Iterable[Bag]) -> list[Tensor]:
        """Each head's descriptors, which are nearly all of the work."""
        bags = list(bags)
        return [head.describe(bags) for head in self.heads]

    def scores(self, descriptors: Sequence[Tensor]) -> list[Tensor]:
        return [head.scores(own) for head, own in zip(self.heads, descriptors, strict=True)]

    def log_probabilities(self, descriptors: Sequence[Tensor]) -> Tensor:
        return self.model.fusion.log_probabilities(self.scores(descriptors))

    def relevance(self, bag: Bag, descriptors: Sequence[Tensor], log_probabilities: Tensor, answer: int) -> Tensor:
        """`[N]`: the slope of the answer's log-odds in each region's weight. Negative regions speak against it."""
        total = torch.zeros(len(bag))
        if len(log_probabilities) > 1:
            slopes = -log_probabilities.index_fill(0, torch.tensor(answer), -torch.inf).softmax(0)
            slopes[answer] = 1
            for head, descriptor, weight in zip(self.heads, descriptors, self.model.fusion.weights, strict=True):
                total += head.relevance(bag, descriptor, weight * slopes) if weight else 0
        return total
