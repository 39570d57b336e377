"""Moving a network towards one hospital's few labelled slides."""

import math

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy

from fedslide.common.bags import Stack
from fedslide.common.heads.protocol import Shots
from fedslide.common.networks.descent import Descent, flat_gradient
from fedslide.common.networks.pace import threads_for, training_precision
from fedslide.common.networks.sampling import pick, regions_per_bag
from fedslide.common.networks.table import Network
from fedslide.common.runtime.devices import sent
from fedslide.common.settings import Settings

HEAD_STIFFNESS = 0.1
STEPS, BAGS_PER_STEP, ROWS_PER_BAG = 40, 32, 128
ADAM = Descent(1e-3, longest_gradient=math.inf, epsilon=1e-8)


def refitted_layer(weight: Tensor, bias: Tensor, shots: Shots) -> Tensor:
    """Logistic regression among the classes with slides, held near the head as it was.

    The changes to their rows sum to zero, so together they gain nothing on the other classes.
    """
    labels, embeddings = shots.labels, shots.descriptors
    counts = torch.tensor([len(patients) for patients in embeddings])
    slides, truth = torch.cat(list(embeddings)), torch.arange(len(labels)).repeat_interleave(counts)
    before, scale = slides @ weight[labels].T + bias[labels], 1 / slides.norm(dim=1).mean()
    change = torch.zeros(len(labels), slides.shape[1], requires_grad=True)
    optimiser = torch.optim.LBFGS([change], max_iter=50, line_search_fn="strong_wolfe")

    def objective() -> Tensor:
        optimiser.zero_grad()
        logits = before + scale * slides @ change.T
        loss = (
            cross_entropy(logits, truth, counts.float().mean() / counts, reduction="sum")
            + HEAD_STIFFNESS * change.square().sum() / 2
        )
        loss.backward()
        return loss

    optimiser.step(objective)
    return weight.index_add(0, labels, scale * change.detach())


def fine_tuned(network: Network, shots: Shots) -> Network:
    """A few steps on all of the network but any costly patch branch."""
    built, settings, rng = network.build().to(shots.device), Settings(), np.random.default_rng(0)
    generator, labels = torch.Generator(shots.device).manual_seed(0), torch.tensor(shots.truth)
    balance = sent(1 / labels.bincount().float(), shots.device)
    for name, parameter in built.named_parameters():
        parameter.requires_grad_(not name.startswith("patch_branch"))
    parameters = [parameter for parameter in built.parameters() if parameter.requires_grad]
    nn.utils.vector_to_parameters(vector := nn.utils.parameters_to_vector(parameters).detach(), parameters)
    typical = float(np.mean([len(load()) for load in shots.bags]))
    regions = min(
        regions_per_bag(typical, settings, network.architecture),
        max(1, ROWS_PER_BAG // (1 + network.architecture.patches)),
    )

    def gradient(_: int) -> Tensor:
        chosen = rng.permutation(len(labels))[:BAGS_PER_STEP].tolist()
        bags = [bag.select(pick(len(bag), regions, rng)) for bag in (shots.bags[index]() for index in chosen)]
        stack = Stack.of(bags, shots.device)
        stack.shift(settings.slide_noise / network.architecture.gain, generator)
        with training_precision(network.architecture, shots.device):
            logits = built(stack).logits
        return flat_gradient(cross_entropy(logits.float(), sent(labels[chosen], shots.device), balance), parameters)

    with threads_for(network.architecture):
        ADAM.follow(vector, range(STEPS), gradient)
    return Network.of(built)
