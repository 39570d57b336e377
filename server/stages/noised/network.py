"""Training a network under noise: the coordinator warms it up on stand-ins, and the sites' patients train its top."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import normalize

from fedslide.common.methods.protocol import Kept, Method
from fedslide.common.methods.stand_ins import StandIns
from fedslide.common.methods.step import RoundState, StandInStep
from fedslide.common.networks.descent import Descent
from fedslide.common.networks.inference import run_network
from fedslide.common.networks.learner import Learner
from fedslide.common.networks.pace import threads_for
from fedslide.common.networks.schedule import learning_rate
from fedslide.common.privacy.clipping import clipped_total
from fedslide.common.settings import Settings
from fedslide.common.sums.gradients import BIAS_INPUT, EmbeddingGradient
from fedslide.common.sums.protocol import Sum, Total

NETWORK_ROUNDS = 4
# A step on a summed gradient is one over: so many times its noise, plus its patients over the greatest rate.
CAUTION, GREATEST_RATE = 4.0, 20.0
WARM_UP_SHARE_OF_STEPS = 0.25
STAND_INS_OF_A_CLASS = 48


@dataclass
class Supplies:
    settings: Settings
    learner: Learner
    patients: Tensor
    prototypes: Tensor
    stand_ins: StandIns | None
    kept: Kept
    device: torch.device


def warm_up(method: Method, supplies: Supplies, seed: int) -> None:
    """The method's own loss, on stand-ins alone. They come from published totals, so this costs no one anything."""
    settings, learner, rng = supplies.settings, supplies.learner, np.random.default_rng(seed)
    generator, received = torch.Generator().manual_seed(seed), learner.to_vector()
    learner.load_vector(vector := received.clone())
    # Nothing tells how long the sites' bags are, and a slide embedding is a bag of one row.
    states = [
        RoundState(received, vector, list(learner.parameters()), regions, rng, generator)
        for regions in (settings.min_regions, settings.min_regions, 1)
    ]
    with threads_for(learner.network.architecture):
        for number in range(1, settings.rounds + 1):
            count = math.ceil(WARM_UP_SHARE_OF_STEPS * settings.min_steps)
            steps = (StandInStep(supplies, states[(number + step) % len(states)]) for step in range(count))
            Descent(learning_rate(number, settings), settings.weight_decay).follow(vector, steps, method.gradient)


def train_top(supplies: Supplies, earlier: Tensor, ask: Callable[[Sum], Total], seed: int) -> None:
    """Only the stage's own patients are asked. Stand-ins take the part of each class's `earlier` ones."""
    network, source, classes = supplies.learner.network, supplies.stand_ins, len(supplies.patients)
    assert source
    rows = source.choose([], list(range(classes)) * STAND_INS_OF_A_CLASS, np.random.default_rng(seed))
    bags = source.draw(rows, supplies.settings.min_regions, 0, torch.Generator().manual_seed(seed))
    drawn, labels = run_network(network, bags).slides, torch.from_numpy(source.labels[rows])
    width, norm = drawn.shape[1], network.last_norm()
    # As in the warm-up, the offset keeps all but a share of the classes' frequencies out of the layer.
    offset = (1 - supplies.settings.prior_strength) * supplies.patients.clamp_min(1).log()
    wanted = EmbeddingGradient(
        weight=network.head_weight.detach().clone(),
        bias=network.head_bias.detach() + offset,
        scale=torch.ones(width),
        shift=torch.zeros(width),
        means=normalize(torch.zeros(classes, width).index_add_(0, labels, normalize(drawn))),
        contrastive_weight=supplies.settings.contrastive_weight,
        typical=float(drawn.norm(dim=1).mean()),
    )
    stands_for = (earlier[labels] / STAND_INS_OF_A_CLASS).double()
    for _ in range(NETWORK_ROUNDS):
        total = ask(wanted)
        rehearsed, _ = clipped_total(
            wanted.of_embeddings(drawn, labels), torch.arange(len(labels)), stands_for, wanted.bound * stands_for
        )
        step = total.values + rehearsed.view(wanted.shape).float()
        step /= CAUTION * total.noise + float(supplies.patients.sum()) / GREATEST_RATE
        layer, (scale, shift) = step[:-2] - step[:-2].mean(0), BIAS_INPUT * step[-2:, :-1] * bool(norm)
        wanted = wanted.replace(
            weight=wanted.weight - layer[:, :-1] / wanted.typical,
            bias=wanted.bias - BIAS_INPUT * layer[:, -1],
            scale=wanted.scale - scale,
            shift=wanted.shift - shift,
        )
    with torch.no_grad():
        network.head_weight.copy_(wanted.weight)
        network.head_bias.copy_(wanted.bias - offset)
        if norm:
            norm.weight.mul_(wanted.scale)
            norm.bias.mul_(wanted.scale).add_(wanted.shift)
