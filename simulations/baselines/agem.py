"""A-GEM (Chaudhry et al., 2019): never step in a direction that raises the loss on the buffer."""

from torch import Tensor
from torch.nn.functional import cross_entropy

from fedslide.common.methods.protocol import Step
from fedslide.common.settings import Settings
from fedslide.simulations.baselines.finetune import Finetune
from fedslide.simulations.baselines.slide_buffer import WholeSlides, recall


def projected(gradient: Tensor, reference: Tensor) -> Tensor:
    """`gradient` without any part that opposes `reference`."""
    return gradient - (gradient @ reference).clamp_max(0) / (reference @ reference).clamp_min(1e-20) * reference


class AGEM(Finetune):
    defaults = Settings(rounds=10, replays_per_step=8, learning_rate=2e-3)
    when_pooled = {"learning_rate": 2e-4, "slide_noise": 0.15}
    buffer = WholeSlides()

    def gradient(self, step: Step) -> Tensor:
        gradient = super().gradient(step)
        memory, _ = recall(step, step.settings.replays_per_step)
        if not memory.bags:
            return gradient
        (replayed,) = step.forward(memory)
        return projected(gradient, step.gradient(cross_entropy(replayed.logits, memory.labels)))
