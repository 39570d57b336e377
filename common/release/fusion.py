"""Adding the heads' weighted scores."""

from collections.abc import Sequence
from typing import Annotated, Self

from pydantic import Field, PositiveFloat
from torch import Tensor

from fedslide.common.heads.protocol import Head
from fedslide.common.storage.records import Record


class Fusion(Record):
    """`softmax(sum(share * scores) / temperature)`, with a share for each head."""

    shares: tuple[Annotated[float, Field(ge=0, le=1)], ...] = (1.0,)
    temperature: PositiveFloat = 1.0

    @classmethod
    def usual(cls, heads: Sequence[Head]) -> Self:
        return cls(shares=tuple(head.usual_share / sum(each.usual_share for each in heads) for head in heads))

    @classmethod
    def of(cls, weights: Sequence[float]) -> Self:
        return cls(shares=tuple(weight / sum(weights) for weight in weights), temperature=1 / sum(weights))

    @property
    def weights(self) -> list[float]:
        return [share / self.temperature for share in self.shares]

    def log_probabilities(self, scores: Sequence[Tensor]) -> Tensor:
        weighted = [weight * head for weight, head in zip(self.weights, scores, strict=True)]
        return sum(weighted[1:], weighted[0]).log_softmax(-1)

    def giving(self, head: int, least: float) -> Self:
        """With at least that share for one head, at the others' cost."""
        if self.shares[head] >= least:
            return self
        rest = (1 - least) / (1 - self.shares[head])
        return self.replace(shares=tuple(least if n == head else rest * share for n, share in enumerate(self.shares)))
