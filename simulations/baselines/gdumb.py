"""GDumb (Prabhu et al., 2020): keep a class-balanced buffer, and train a new network on it alone."""

from torch import Tensor
from torch.nn.functional import cross_entropy

from fedslide.common.methods.protocol import Method, Step
from fedslide.common.settings import Settings
from fedslide.simulations.baselines.slide_buffer import WholeSlidesAtOnce, recall


class GDumb(Method):
    defaults = Settings(rounds=10, learning_rate=2e-3)
    when_pooled = {"learning_rate": 1e-3, "min_steps": 6}
    buffer = WholeSlidesAtOnce()

    def rehearsal_share(self, settings: Settings) -> float:
        return settings.rehearsal_share

    def first_weights(self, last: Tensor) -> None:
        return None

    def loss(self, step: Step) -> Tensor:
        memory, _ = recall(step, step.settings.bags_per_step)
        (output,) = step.forward(memory)
        return cross_entropy(output.logits, memory.labels)
