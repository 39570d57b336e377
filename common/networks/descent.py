"""The one training loop."""

from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple, TypeVar

import torch
from torch import Tensor, nn

S = TypeVar("S")


class Descent(NamedTuple):
    """AdamW, which starts afresh each time, so that the same steps give the same weights."""

    rate: float
    weight_decay: float = 0
    longest_gradient: float = 5.0
    # Adam's usual 1e-8 turns the rounding noise of a near-zero gradient into a full step.
    epsilon: float = 1e-6

    def follow(self, vector: Tensor, steps: Iterable[S], gradient: Callable[[S], Tensor]) -> None:
        """The parameters are views of `vector`, so that the optimiser's step is one operation."""
        optimiser = torch.optim.AdamW([vector], self.rate, weight_decay=self.weight_decay, eps=self.epsilon, fused=True)
        for step in steps:
            self.take_step(gradient, step, vector, optimiser)

    def take_step(self, gradient: Callable[[S], Tensor], step: S, vector: Tensor, optimiser: torch.optim.AdamW) -> None:
        slope = gradient(step)
        vector.grad = slope.mul_((self.longest_gradient / slope.norm()).clamp_max(1))
        optimiser.step()


def flat_gradient(loss: Tensor, parameters: Sequence[nn.Parameter]) -> Tensor:
    return torch.cat([part.flatten() for part in torch.autograd.grad(loss, parameters, materialize_grads=True)])
