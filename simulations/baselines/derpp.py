"""DER++ (Buzzega et al., 2020): replay both the labels and the past logits of buffered slides."""

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy, mse_loss

from fedslide.common.methods.protocol import Method, Step
from fedslide.common.settings import Settings
from fedslide.simulations.baselines.slide_buffer import WholeSlides, recall


class DERPlusPlus(Method):
    defaults = Settings(rounds=10, replays_per_step=8, replay_weight=1, learning_rate=1e-3, slide_noise=0.6)
    buffer = WholeSlides()

    def loss(self, step: Step) -> Tensor:
        """The two terms have their own draws. A past logit exists only for the classes known at the time."""
        settings = step.settings
        labelled, _ = recall(step, settings.replays_per_step)
        distilled, slides = recall(step, settings.replays_per_step)
        real, replayed, compared = step.forward(step.real, labelled, distilled)
        loss = cross_entropy(real.logits, step.real.labels)
        if slides:
            present = torch.cat([row[: len(slide.logits)] for row, slide in zip(compared.logits, slides, strict=True)])
            loss += settings.distillation_weight * mse_loss(present, torch.cat([slide.logits for slide in slides]))
            loss += settings.replay_weight * cross_entropy(replayed.logits, labelled.labels)
        return loss
