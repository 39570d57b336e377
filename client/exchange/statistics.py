"""A batch's cohort statistics."""

import math
from functools import partial

import torch
from torch import Tensor

from fedslide.client.batches.records import Batch
from fedslide.client.cohorts.loader import BagLoader, key_of
from fedslide.client.cohorts.patients import patient_weights
from fedslide.client.cohorts.slide import grouped, patients_of
from fedslide.common.bags import in_groups
from fedslide.common.sums.batches import Policy
from fedslide.common.sums.scatter import Scatter, energy
from fedslide.common.sums.sketch import Directions, fingerprint, sketches_of
from fedslide.common.sums.statistics import BatchStatistics

# Directions of regions come from an even sample of each bag, where the batch has more than this in all.
MOST_NUMBERS, FEWEST_REGIONS = 1 << 24, 8


def describe(batch: Batch, loader: BagLoader, matrix: Directions, policy: Policy) -> BatchStatistics:
    classes, width = grouped(batch.training, "label"), matrix.shape[0]
    most_regions = max(FEWEST_REGIONS, MOST_NUMBERS // width // len(batch.training))
    key, patch_sum = key_of(fingerprint(matrix)), torch.zeros(width)
    sketches, means, regions = [], [], []
    for slides in classes.values():
        weights = patient_weights(slides)
        slide_sketches, slide_means, shares = [], list[Tensor](), iter(weights.sum(0).to_dense().tolist())
        for bags in in_groups(loader.bags(slides)):
            group = slides[len(slide_means) :][: len(bags)]
            slide_sketches.append(loader.described(key, group, partial(sketches_of, matrix=matrix)))
            for bag, share in zip(bags, shares, strict=False):
                slide_means.append(bag.regions.mean(0))
                regions.append(_about(slide_means[-1], bag.regions, most_regions).mul_(share**0.5))
                if bag.patches is not None:
                    patch_sum += share * (bag.patches - bag.regions[:, None]).square_().mean((0, 1))
        sketches.append(weights @ torch.cat(slide_sketches))
        means.append(weights @ torch.stack(slide_means))

    counts = tuple(len(patients) for patients in means)
    # A patient with two labels is still one patient.
    distinct = len(patients_of(batch.training))

    def summed(descriptors: list[Tensor], rank: int) -> tuple[Tensor, Scatter]:
        residuals = torch.cat([patients - patients.mean(0) for patients in descriptors])
        return torch.stack([patients.mean(0) for patients in descriptors]), Scatter.cut(residuals, rank, sum(counts))

    sketch_means, sketch_scatter = summed(sketches, policy.directions(distinct))
    mean_rows, slide_scatter = summed(means, policy.directions(distinct))
    return BatchStatistics(
        task=batch.task,
        labels=tuple(classes),
        patients=counts,
        sketch_means=sketch_means,
        sketch_scatter=sketch_scatter,
        slide_means=mean_rows,
        slide_scatter=slide_scatter,
        region_scatter=Scatter.cut(torch.cat(regions), policy.directions(distinct, of_regions=True), sum(counts)),
        patch_variance=patch_sum / sum(counts) if batch.spec.patches else None,
    )


def _about(mean: Tensor, regions: Tensor, most: int) -> Tensor:
    """At most so many residuals, scaled so that their squares sum to all the regions' variance."""
    residuals = regions - mean
    sample = residuals[:: math.ceil(len(regions) / most)]
    return sample * math.sqrt(energy(residuals) / max(energy(sample), 1e-24) / len(regions))
