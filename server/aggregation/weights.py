"""The network's side of aggregation: averaging the changes, and scaling its input. These are pure functions."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from fedslide.common.networks.classifier import Architecture
from fedslide.common.sums.statistics import BatchStatistics, counts_of

LEAST_SPREAD, USUAL_SPREAD = 0.35, 0.6


def average(changes: Mapping[str, Tensor], weights: Mapping[str, float]) -> Tensor:
    total = sum(weights[site] for site in changes)
    mean = torch.zeros_like(next(iter(changes.values())))
    for site in sorted(changes):
        mean.add_(changes[site], alpha=weights[site] / total)
    return mean


def magnifying(architecture: Architecture, batches: Sequence[BatchStatistics]) -> Architecture:
    """Some encoders' rows all point almost the same way. A network learns nothing from them unless they are spread."""
    counts = counts_of(batches).double()
    centre = counts / counts.sum() @ torch.cat([batch.slide_means for batch in batches]).double()
    # Rows have a mean square of one, so their variance is what the centre's leaves of it.
    spread = max(1 - float(centre.square().mean()), 1e-6) ** 0.5
    if spread >= LEAST_SPREAD:
        return architecture
    return architecture.replace(centre=tuple(centre.tolist()), gain=USUAL_SPREAD / spread)
