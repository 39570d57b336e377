"""The default method: ADaFGrad with stand-ins, SCDA's cross-centre constraint and a closed-form head."""

from dataclasses import replace

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy

from fedslide.common.heads.closed_form import ClosedFormHead
from fedslide.common.heads.network import NetworkHead
from fedslide.common.methods.adafgrad import ovla_loss
from fedslide.common.methods.buro import BuRo
from fedslide.common.methods.protocol import Method, Step
from fedslide.common.methods.supplies import STAND_INS, TEXT_PROTOTYPES
from fedslide.common.networks.losses import gradient_distillation_loss, supervised_contrastive_loss
from fedslide.common.settings import Settings

# Regions come in random order, so the first few are a fair sample, and OVLA on them costs little.
OVLA_REGIONS = 3


class FedSlide(Method):
    defaults = Settings(min_steps=32, replay_weight=1)
    heads = (NetworkHead, ClosedFormHead)
    supplies = (TEXT_PROTOTYPES, STAND_INS)
    buffer = BuRo()

    def has_bounded_network(self) -> bool:
        return True

    def rehearsal_share(self, settings: Settings) -> float:
        return settings.rehearsal_share if settings.buffer_regions else 0

    def loss(self, step: Step) -> Tensor:
        settings = step.settings
        replay = step.replay_slides()
        stand_ins = (
            step.stand_ins(step.real.classes or replay.classes) if settings.stand_in_weight else step.sampled([], [])
        )
        if not settings.stand_in_references:
            stand_ins = replace(stand_ins, references=torch.zeros_like(stand_ins.references))
        sources = step.real, replay, stand_ins
        weights = 1.0, settings.replay_weight, settings.stand_in_weight
        outputs = step.forward(*sources, described=OVLA_REGIONS)

        # A site sees classes at other rates than the federation does, and the newest most of all. Offsetting
        # the logits by that ratio keeps its own mix out of the head.
        shares = torch.stack([weight * part.shares for weight, part in zip(weights, sources, strict=True)]).sum(0)
        offset = (shares + 1e-6).log() - settings.prior_strength * step.patients.log()
        terms = [
            weight * cross_entropy(output.logits + offset, source.labels)
            for weight, source, output in zip(weights, sources, outputs, strict=True)
            if source.bags
        ]
        if step.real.bags:
            terms.append(ovla_loss(step, outputs[0]))

        slides = torch.cat([output.slides for output in outputs])
        labels = torch.cat([source.labels for source in sources])
        references = torch.cat([source.references for source in sources])
        terms.append(settings.contrastive_weight * supervised_contrastive_loss(slides, labels))
        terms.append(settings.ppgd_weight * gradient_distillation_loss(slides, references))
        return torch.stack(terms).sum()
