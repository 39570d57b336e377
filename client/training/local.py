"""One round of training at one site."""

import math

import numpy as np
import torch
from torch import Tensor

from fedslide.client.training.sampling import regions_per_bag, replay_schedule, schedule
from fedslide.client.training.step import Material, SiteStep
from fedslide.common.methods.protocol import Method
from fedslide.common.networks import threads_for
from fedslide.common.settings import Settings

MAX_GRADIENT_NORM = 5.0
# Adam's usual 1e-8 turns the rounding noise of a near-zero gradient into a full step.
EPSILON = 1e-6


def learning_rate(round_number: int, settings: Settings) -> float:
    """A cosine decay over the stage's rounds, which count from 1."""
    return settings.learning_rate * (1 + math.cos(math.pi * (round_number - 1) / settings.rounds)) / 2


def train_round(material: Material, method: Method, weights: Tensor, round_number: int, seed: int) -> Tensor:
    """The change to the weights. The optimiser starts afresh, so the same request gives the same answer."""
    settings, learner = material.brief.settings, material.learner
    rng, generator = np.random.default_rng(seed), torch.Generator().manual_seed(seed)
    # All parameters are views of one vector, so that the optimiser's step is one operation.
    vector = weights.to(material.device, copy=True)
    learner.load_vector(vector)
    parameters = list(learner.parameters())
    rate = learning_rate(round_number, settings)
    optimiser = torch.optim.AdamW([vector], rate, weight_decay=settings.weight_decay, eps=EPSILON, fused=True)
    regions = regions_per_bag(material.typical_regions, settings)
    steps = schedule(len(material.slides), material.brief.sites, settings, rng)
    replays = replay_schedule(
        material.memories, material.replay_shares, len(steps), settings.replays_per_step, material.min_patients, rng
    )
    with threads_for(material.brief.architecture):
        for chosen, replayed in zip(steps, replays, strict=True):
            loss = method.loss(SiteStep(material, chosen, replayed, regions, rng, generator))
            gradients = torch.autograd.grad(loss, parameters, materialize_grads=True)
            gradient = torch.cat([part.flatten() for part in gradients])
            vector.grad = gradient.mul_((MAX_GRADIENT_NORM / gradient.norm()).clamp_max(1))
            optimiser.step()
    return vector.cpu() - weights
