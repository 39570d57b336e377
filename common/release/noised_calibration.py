"""Fitting a release's fusion and thresholds to a few noised numbers. These are pure functions."""

import math
from collections.abc import Sequence
from statistics import NormalDist

import torch
from torch import Tensor

from fedslide.common.release.abstention import Thresholds
from fedslide.common.release.calibration import NOTHING_IS_SURE, can_show, less_an_error
from fedslide.common.sums.checks import CURVATURE_WEIGHT, SURENESS_EDGES
from fedslide.common.sums.protocol import Total

# How far, in logs, a head's weight is expected to be from its best.
USUAL_DOUBT = 0.5
# The mean size of a known slide's distance before any is seen, how far it may be from that, and the least it can be.
USUAL_SPREAD, SPREAD_DOUBT, LEAST_SPREAD = 0.2, 0.1, 0.05


def stepped(weights: Tensor, slopes: Total) -> Tensor:
    """One Newton step on the log of the heads' weights, cut short in each direction by what noise leaves unsure."""
    curvature = slopes.values[:, 1:] / CURVATURE_WEIGHT
    values, vectors = torch.linalg.eigh((curvature + curvature.T) / 2)
    values = (values - 2 * slopes.noise / CURVATURE_WEIGHT).clamp_min(0)
    gains = values / (values.square() + (values + slopes.noise**2) / USUAL_DOUBT**2)
    return weights * torch.exp(-(vectors @ (gains * (vectors.T @ slopes.values[:, 0]))).clamp(-1, 1))


def patients_in(sureness: Total) -> float:
    """As many as there surely are."""
    return float(sureness.values.sum()) - 2 * sureness.noise * math.sqrt(sureness.values.numel())


def fit_noised_thresholds(sureness: Total, stated_accuracy: float) -> Thresholds:
    """The lowest threshold that reaches the accuracy even with its noise against it, and with a standard error's."""
    right, wrong = sureness.values.double().flip(1).cumsum(1).flip(1).tolist()
    assured = {}
    for index, edge in enumerate(SURENESS_EDGES[1:], 1):
        mistakes = max(wrong[index], 0) + sureness.noise * math.sqrt(len(SURENESS_EDGES) - index) / 2
        patients = right[index] + mistakes
        if can_show(stated_accuracy, right[index]) and right[index] >= stated_accuracy * patients:
            assured[edge] = min(less_an_error(right[index] / patients, patients), stated_accuracy)
    return Thresholds(
        least_probability=max(assured, key=assured.__getitem__, default=NOTHING_IS_SURE),
        stated_accuracy=stated_accuracy,
    )


def limit_of_familiarity(spreads: Sequence[tuple[Total, int]], unfamiliar_share: float) -> float:
    """From each stage's summed sizes of distances, and its patients. Noise would hide a tail, so it is a Gaussian's."""
    total, patients = sum(float(spread.values) for spread, _ in spreads), max(sum(count for _, count in spreads), 1)
    trust = 1 / (1 + sum(spread.noise**2 for spread, _ in spreads) / (patients * SPREAD_DOUBT) ** 2)
    size = max(trust * total / patients + (1 - trust) * USUAL_SPREAD, LEAST_SPREAD)
    return round(size * math.sqrt(math.pi / 2) * NormalDist().inv_cdf(1 - unfamiliar_share), 2)
