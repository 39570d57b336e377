"""The one training loop."""

from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple, TypeVar

import torch
from torch import Tensor, nn
from torch.optim.adamw import adamw

S = TypeVar("S")


class AdamState(NamedTuple):
    first: Tensor
    second: Tensor
    steps: Tensor


class Descent(NamedTuple):
    """AdamW, which starts afresh each time, so that the same steps give the same weights."""

    rate: float
    weight_decay: float = 0
    longest_gradient: float = 5.0
    # Adam's usual 1e-8 turns the rounding noise of a near-zero gradient into a full step.
    epsilon: float = 1e-6

    def follow(self, vector: Tensor, steps: Iterable[S], gradient: Callable[[S], Tensor]) -> None:
        """The parameters are views of `vector`, so that the optimiser's step is one operation."""
        state = AdamState(torch.zeros_like(vector), torch.zeros_like(vector), vector.new_zeros(()))
        for step in steps:
            self.take_step(gradient, step, vector, state)

    def take_step(self, gradient: Callable[[S], Tensor], step: S, vector: Tensor, state: AdamState) -> None:
        slope = gradient(step)
        slope.mul_((self.longest_gradient / slope.norm()).clamp_max(1))
        # The function, because the class imports PyTorch's compiler, which takes seconds.
        adamw(
            [vector],
            [slope],
            [state.first],
            [state.second],
            [],
            [state.steps],
            fused=True,
            amsgrad=False,
            beta1=0.9,
            beta2=0.999,
            lr=self.rate,
            weight_decay=self.weight_decay,
            eps=self.epsilon,
            maximize=False,
        )


def flat_gradient(loss: Tensor, parameters: Sequence[nn.Parameter]) -> Tensor:
    return torch.cat([part.flatten() for part in torch.autograd.grad(loss, parameters, materialize_grads=True)])
