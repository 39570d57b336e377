"""ADaFGrad (Bui et al.): the paper's losses at each site, with the weights averaged."""

from torch import Tensor
from torch.nn.functional import cross_entropy

from fedslide.common.methods.buro import BuRo
from fedslide.common.methods.protocol import Method, Step
from fedslide.common.methods.supplies import TEXT_PROTOTYPES
from fedslide.common.networks.classifier import Output
from fedslide.common.networks.losses import gradient_distillation_loss, prototype_loss, self_similarity_loss
from fedslide.common.settings import Settings


def ovla_loss(step: Step, real: Output) -> Tensor:
    """Eq. 4: online vision-language adaptation of the real bags' region features."""
    aligned = step.aligner(real.regions)
    towards_text = prototype_loss(aligned, step.real.labels, step.prototypes)
    alike = self_similarity_loss(aligned, real.regions)
    return step.settings.prototype_weight * towards_text + step.settings.self_similarity_weight * alike


class ADaFGrad(Method):
    defaults = Settings(rounds=10, replays_per_step=8, replay_weight=1, replay_balance=1, learning_rate=1e-3)
    when_pooled = {"learning_rate": 2e-4}
    supplies = (TEXT_PROTOTYPES,)
    buffer = BuRo()

    def loss(self, step: Step) -> Tensor:
        """Eq. 11."""
        settings, replay = step.settings, step.replay()
        real, replayed = step.forward(step.real, replay, described=settings.max_regions)
        loss = cross_entropy(real.logits, step.real.labels) + ovla_loss(step, real)
        if replay.bags:
            loss += settings.replay_weight * cross_entropy(replayed.logits, replay.labels)
            loss += settings.ppgd_weight * gradient_distillation_loss(replayed.slides, replay.references)
        return loss
