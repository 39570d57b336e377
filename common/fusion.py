"""Adding the two heads' weighted log-probabilities, and the fixed grid that the weights are chosen from."""

from dataclasses import dataclass
from itertools import product

from torch import Tensor

from fedslide.common.records import Record


@dataclass(frozen=True)
class HeadScores:
    """Each head's `[B, classes]` scores, or None for a head that the model lacks."""

    hit: Tensor | None
    closed_form: Tensor | None
    distances: Tensor | None = None
    """`[B, tasks]`: how unfamiliar each slide is to each task."""


class Fusion(Record):
    """`softmax((share * hit + (1 - share) * closed_form / 8) / temperature)`; a lone head has the whole share."""

    hit_share: float = 0.2
    temperature: float = 1.0

    def weights(self, has_hit: bool, has_closed_form: bool) -> tuple[float, float]:
        share = self.hit_share if has_hit and has_closed_form else float(has_hit)
        # The discriminant treats thousands of related features as evidence apart, so its scores are on a larger scale.
        return share / self.temperature, (1 - share) / 8 / self.temperature

    def log_probabilities(self, scores: HeadScores) -> Tensor:
        heads = scores.hit, scores.closed_form
        weights = self.weights(scores.hit is not None, scores.closed_form is not None)
        weighted = [weight * head for weight, head in zip(weights, heads, strict=True) if head is not None]
        return sum(weighted[1:], weighted[0]).log_softmax(-1)


HIT_SHARES = (0.0, 0.05, 0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9, 0.95, 0.98, 1.0)
TEMPERATURES = tuple(2 ** (step / 4) for step in range(-8, 17))
GRID = tuple(Fusion(hit_share=share, temperature=heat) for share, heat in product(HIT_SHARES, TEMPERATURES))
