"""What each region of a slide adds to the answer that the model gave, through both heads."""

import math

import torch
from torch import Tensor

from fedslide.common.bags import Bag, Stack
from fedslide.common.classifier import Classifier, Pass
from fedslide.common.inference import Scorer
from fedslide.common.statistics import SKETCH_POWER, random_features, sketch

# Attention's cost grows with the square of the regions, so a larger bag is explained in random parts of this size.
REGIONS_AT_ONCE = 2048


def relevance(scorer: Scorer, bag: Bag, log_probabilities: Tensor, answer: int) -> Tensor:
    """`[N]`: the slope of the answer's log-odds in each region's weight. Negative regions speak against it."""
    model, total = scorer.model, torch.zeros(len(bag))
    if len(log_probabilities) == 1:
        return total
    slopes = -log_probabilities.index_fill(0, torch.tensor(answer), -torch.inf).softmax(0)
    slopes[answer] = 1
    of_hit, of_closed_form = model.fusion.weights(scorer.network is not None, model.closed_form is not None)
    if scorer.network is not None and of_hit:
        total += _through_network(scorer.network, bag, of_hit * slopes)
    if model.closed_form and scorer.matrix is not None and of_closed_form:
        direction = (of_closed_form * slopes @ model.closed_form.weight).to(scorer.device)
        total += _through_sketch(bag.regions.to(scorer.device), scorer.matrix, direction).cpu()
    return total


def _through_network(network: Classifier, bag: Bag, slopes: Tensor) -> Tensor:
    device, found = network.head_weight.device, torch.zeros(len(bag))
    order = torch.randperm(len(bag), generator=torch.Generator().manual_seed(0))
    for rows in order.tensor_split(math.ceil(len(bag) / REGIONS_AT_ONCE)):
        emphasis = torch.ones(1, len(rows), device=device, requires_grad=True)
        logits = network(Stack.of([bag.select(rows)], device), Pass(emphasis=emphasis)).logits[0]
        found[rows] = torch.autograd.grad(logits @ slopes.to(device), emphasis)[0][0].cpu() * len(rows) / len(bag)
    return found


def _through_sketch(regions: Tensor, matrix: Tensor, direction: Tensor) -> Tensor:
    roots = sketch(regions, matrix)
    means = roots ** (1 / SKETCH_POWER)
    slopes = direction * SKETCH_POWER * roots / means.clamp_min(1e-30) / len(regions)
    return torch.cat([features @ slopes for features in random_features(regions, matrix)]) - means @ slopes
