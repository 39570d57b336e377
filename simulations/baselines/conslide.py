"""ConSlide (Huang et al., 2023): BuRo replay, and a patch branch that learns only from cross-scale similarity."""

from torch import Tensor
from torch.nn.functional import cross_entropy

from fedslide.common.methods.buro import BuRo
from fedslide.common.methods.protocol import Method, Step
from fedslide.common.settings import Settings


class ConSlide(Method):
    defaults = Settings(rounds=10, replays_per_step=8, replay_weight=1, replay_balance=1, learning_rate=1e-3)
    when_pooled = {"learning_rate": 2e-4}
    buffer = BuRo()

    def loss(self, step: Step) -> Tensor:
        settings, replay = step.settings, step.replay()
        real, replayed = step.forward(step.real, replay, asynchronous=True)
        loss = cross_entropy(real.logits, step.real.labels) + settings.cross_scale_weight * real.mismatch.mean()
        if replay.bags:
            loss += settings.replay_weight * cross_entropy(replayed.logits, replay.labels)
        return loss
