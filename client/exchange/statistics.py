"""A batch's cohort statistics."""

import torch
from torch import Tensor

from fedslide.client.batches.records import Batch
from fedslide.client.cohorts.loader import BagLoader
from fedslide.client.cohorts.patients import patient_weights
from fedslide.client.cohorts.slide import grouped, patients_of
from fedslide.common.bags import in_groups
from fedslide.common.sums.batches import Policy
from fedslide.common.sums.scatter import Scatter
from fedslide.common.sums.sketch import sketches_of
from fedslide.common.sums.statistics import BatchStatistics


def describe(batch: Batch, loader: BagLoader, matrix: Tensor, policy: Policy) -> BatchStatistics:
    classes = grouped(batch.training, "label")
    width = len(matrix)
    region_sum = torch.zeros(width, width, dtype=torch.float64)
    patch_sum = torch.zeros(width)
    sketches, means = [], []
    for slides in classes.values():
        weights = patient_weights(slides)
        slide_sketches, slide_means, shares = [], [], iter(weights.sum(0).to_dense().tolist())
        for bags in in_groups(loader.bags(slides)):
            slide_sketches.append(sketches_of(bags, matrix))
            residuals = []
            for bag, share in zip(bags, shares, strict=False):
                slide_means.append(bag.regions.mean(0))
                residuals.append((bag.regions - slide_means[-1]).mul_((share / len(bag)) ** 0.5))
                if bag.patches is not None:
                    patch_sum += share * (bag.patches - bag.regions[:, None]).square_().mean((0, 1))
            rows = torch.cat(residuals).to(matrix.device)
            region_sum += (rows.T @ rows).cpu()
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
        region_scatter=Scatter.of_products(region_sum, policy.directions(distinct, of_regions=True), sum(counts)),
        patch_variance=patch_sum / sum(counts) if batch.spec.patches else None,
    )
