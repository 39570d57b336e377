"""FedProx (Li et al., 2020): fine-tuning, with each site held near the weights that the round began with."""

from torch import Tensor

from fedslide.common.methods.protocol import Step
from fedslide.common.settings import Settings
from fedslide.simulations.baselines.finetune import Finetune


class FedProx(Finetune):
    defaults = Settings(rounds=10, learning_rate=1e-3, penalty_weight=10)
    when_pooled = {"learning_rate": 1e-5}

    def gradient(self, step: Step) -> Tensor:
        """Of the loss plus `penalty_weight / 2 * |drift| ** 2`."""
        return super().gradient(step).add_(step.drift, alpha=step.settings.penalty_weight)
