"""A stage's class means and scatter, from three noised sums."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from fedslide.common.privacy.accountant import budget_of
from fedslide.common.privacy.masks import noise_share
from fedslide.common.sums.protocol import Sum, Total
from fedslide.common.sums.residuals import COUNT_WEIGHT, LENGTH_WEIGHT, Products, Residuals
from fedslide.common.sums.scatter import Scatter
from fedslide.common.sums.statistics import BatchStatistics, counts_of
from fedslide.common.tasks.task import ClassName

CENTRE_SHARE, MEANS_SHARE, SCATTER_SHARE = 0.036, 0.106, 0.043
ALL_SHARES = CENTRE_SHARE + MEANS_SHARE + SCATTER_SHARE
WIDEST_SCATTER = 4096
# No direction is taken to hold more than this share of the scatter.
LEADING_SHARE = 0.15
MOST_DIRECTIONS = 64


class Found(NamedTuple):
    batches: list[BatchStatistics]
    """One for each task."""
    count_noise: float
    unspent: float
    """The scatter's share, where noise would have hidden all of it."""


class _Step(NamedTuple):
    counts: Tensor
    means: Tensor
    variances: Tensor
    """Of the rows' entries, about their mean."""
    noise: float


def patients_needed(epsilon: float, sites: int, width: int) -> int:
    """With fewer in a class, the noise on its mean is longer than one patient's own distance from it."""
    return math.ceil(math.sqrt(width * sites * noise_share(sites) / (MEANS_SHARE * budget_of(epsilon))))


def estimate(
    total: Callable[[Sum, float], Total],
    classes: Sequence[ClassName],
    tasks: Sequence[str],
    earlier: Sequence[BatchStatistics],
    width: int,
) -> Found:
    """For the patients of `tasks`. Each sum is about what the last one found, which keeps residuals short."""
    origin = torch.zeros(width)
    if earlier:
        origin = counts_of(earlier) / counts_of(earlier).sum() @ torch.cat([batch.slide_means for batch in earlier])
    of_task = tuple(tasks.index(name.task) if name.task in tasks else 0 for name in classes)
    centres = _refined(total, Residuals(groups=of_task, origins=origin.repeat(len(tasks), 1)), CENTRE_SHARE).means
    wanted = Residuals(groups=tuple(range(len(classes))), origins=centres[list(of_task)])
    step = _refined(total, wanted, MEANS_SHARE)
    rows = [[row for row, name in enumerate(classes) if name.task == task] for task in tasks]
    counts = step.counts.round().clamp_min(1).long()
    patients = int(sum(counts[own].sum() for own in rows))
    unit = Scatter(directions=torch.zeros(0, width), remainder=patients / width, count=patients)
    edge = step.noise * math.sqrt(2 * width * MEANS_SHARE / SCATTER_SHARE) / wanted.bound
    if has_scatter := width <= WIDEST_SCATTER and LEADING_SHARE * patients > edge / 2:
        unit = _denoised(total(Products(means=step.means), SCATTER_SHARE), patients)

    batches = []
    for task, own in zip(tasks, rows, strict=True):
        weights, count = counts[own] / counts[own].sum(), int(counts[own].sum())
        of_slides = float(weights @ step.variances[own])
        # A row's entries have a mean square of one. Regions have what is left, and are taken to vary as slides do.
        of_regions = max(1 - of_slides - float(weights @ step.means[own].square().mean(1)), 0)
        batches.append(
            BatchStatistics(
                task=task,
                labels=tuple(classes[row].label for row in own),
                patients=tuple(counts[own].tolist()),
                sketch_means=torch.zeros(len(own), 0),
                sketch_scatter=Scatter(directions=torch.zeros(0, 0), remainder=0, count=count),
                slide_means=step.means[own],
                slide_scatter=_scaled(unit, of_slides, count),
                region_scatter=_scaled(unit, of_regions, count),
                patch_variance=None,
            )
        )
    return Found(batches, step.noise / COUNT_WEIGHT, 0 if has_scatter else SCATTER_SHARE)


def _refined(total: Callable[[Sum, float], Total], wanted: Residuals, share: float) -> _Step:
    found, width = total(wanted, share), wanted.origins.shape[1]
    counts, directions = found.values[:, 0] / COUNT_WEIGHT, found.values[:, 2:]
    # A group that noise could hide borrows the length of all the groups together.
    doubt, summed = 2 * found.noise / COUNT_WEIGHT, found.values[:, 1] / LENGTH_WEIGHT
    counted = counts > doubt
    usual = float(summed[counted].sum() / counts[counted].sum()) if counted.any() else 1
    lengths = ((summed + doubt * usual) / (counts.clamp_min(0) + doubt)).clamp(1e-3, 2)
    # James and Stein's shrinkage, by the share of a sum's squared length that noise explains.
    signal = (1 - width * found.noise**2 / directions.square().sum(1)).clamp_min(0)
    mean = (directions * (signal / counts.clamp_min(doubt))[:, None]).renorm(2, 0, 1)
    explained = (mean.square().sum(1) / signal.clamp_min(1e-9)).clamp_max(0.99)
    means = wanted.origins + mean * lengths[:, None] * math.sqrt(width)
    return _Step(counts, means.renorm(2, 0, math.sqrt(width)), lengths**2 * (1 - explained), found.noise)


def _denoised(products: Total, patients: int) -> Scatter:
    """Noise alone gives eigenvalues up to Wigner's edge. Those past it are shrunk by what it adds to them."""
    width = len(products.values)
    values, vectors = torch.linalg.eigh((products.values + products.values.T) / 2)
    values = (values.clamp_min(0) ** 2 - 2 * width * products.noise**2).clamp_min(0).sqrt()[-MOST_DIRECTIONS:]
    values *= min(1, 0.9 * patients / max(float(values.sum()), 1e-9))
    directions = (vectors[:, -MOST_DIRECTIONS:] * values.sqrt()).T[values > 0]
    return Scatter(directions=directions, remainder=(patients - float(values.sum())) / width, count=patients)


def _scaled(unit: Scatter, variance: float, count: int) -> Scatter:
    factor = variance * unit.directions.shape[1] * count / unit.count
    return Scatter(directions=unit.directions * math.sqrt(factor), remainder=unit.remainder * factor, count=count)
