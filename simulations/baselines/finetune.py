"""The lower bound: each stage trains on its new slides, and nothing guards the old tasks."""

from torch import Tensor
from torch.nn.functional import cross_entropy

from fedslide.common.methods.protocol import Method, Step
from fedslide.common.settings import Settings


class Finetune(Method):
    defaults = Settings(rounds=10, learning_rate=5e-5)
    when_pooled = {"learning_rate": 1e-5}

    def loss(self, step: Step) -> Tensor:
        (output,) = step.forward(step.real)
        return cross_entropy(output.logits, step.real.labels)
