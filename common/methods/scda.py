"""SCDA (Carretero et al.): supervised contrastive learning, with every class from every centre in each step."""

import torch
from torch import Tensor

from fedslide.common.heads.network import NearestMeanHead
from fedslide.common.methods.protocol import Method, Step
from fedslide.common.methods.supplies import STAND_INS
from fedslide.common.networks.losses import supervised_contrastive_loss
from fedslide.common.settings import Settings


class SCDA(Method):
    defaults = Settings(width=64, rounds=10, min_steps=20, slide_noise=0.35)
    network = "projector"
    heads = (NearestMeanHead,)
    supplies = (STAND_INS,)

    def loss(self, step: Step) -> Tensor:
        """Eq. 1, under the cross-centre constraint."""
        sources = step.every_class_and_centre()
        slides = torch.cat([output.slides for output in step.forward(*sources)])
        return supervised_contrastive_loss(slides, torch.cat([source.labels for source in sources]))
