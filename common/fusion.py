"""Adding the two heads' weighted log-probabilities, and the fixed grid that the weights are chosen from."""

from dataclasses import dataclass
from itertools import product

import torch
from torch import Tensor

from fedslide.common.records import Record


@dataclass(frozen=True)
class HeadScores:
    """Each head's `[B, classes]` scores, or None for a head that the model lacks."""

    hit: Tensor | None
    closed_form: Tensor | None


class Fusion(Record):
    """`softmax((share * hit + (1 - share) * closed_form / 8) / temperature)`; a lone head has the whole share."""

    hit_share: float = 0.2
    temperature: float = 1.0

    def log_probabilities(self, scores: HeadScores) -> Tensor:
        # The discriminant treats thousands of related features as evidence apart, so its scores are on a larger scale.
        closed_form = None if scores.closed_form is None else scores.closed_form / 8
        if scores.hit is not None and closed_form is not None:
            mixed = torch.lerp(closed_form, scores.hit, self.hit_share)
        else:
            lone = scores.hit if closed_form is None else closed_form
            assert lone is not None
            mixed = lone
        return (mixed / self.temperature).log_softmax(-1)


HIT_SHARES = (0.0, 0.05, 0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9, 0.95, 0.98, 1.0)
TEMPERATURES = tuple(2 ** (step / 4) for step in range(-8, 17))
GRID = tuple(Fusion(hit_share=share, temperature=heat) for share, heat in product(HIT_SHARES, TEMPERATURES))
