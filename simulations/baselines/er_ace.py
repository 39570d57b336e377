"""ER-ACE (Caccia et al., 2022): replay, with a cross-entropy that keeps new slides from pushing old classes down."""

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy

from fedslide.common.methods.protocol import Method, Step
from fedslide.common.settings import Settings
from fedslide.simulations.baselines.slide_buffer import WholeSlidesAtOnce, recall


class ERACE(Method):
    defaults = Settings(rounds=10, replays_per_step=8, learning_rate=5e-4, replay_weight=0.3)
    when_pooled = {"learning_rate": 1e-3, "replay_weight": 0.4, "replays_per_step": 16, "rounds": 4}
    # Only the buffer sets new classes against old ones, so it must hold both.
    buffer = WholeSlidesAtOnce()

    def loss(self, step: Step) -> Tensor:
        """New slides compete among the classes in their step, and replayed ones among all."""
        memory, _ = recall(step, step.settings.replays_per_step)
        real, replayed = step.forward(step.real, memory)
        absent = torch.ones_like(step.patients, dtype=torch.bool).index_fill(0, step.real.labels, False)
        incoming = cross_entropy(real.logits.masked_fill(absent, -torch.inf), step.real.labels)
        return incoming + step.settings.replay_weight * cross_entropy(replayed.logits, memory.labels)
