"""The aggregates that a site computes from a batch: cohort statistics, and references."""

from collections.abc import Callable, Iterator, Sequence

import numpy as np
import torch
from torch import Tensor

from fedslide.client.cohorts.slide import Slide, grouped, patients_of
from fedslide.client.state import Batch
from fedslide.common.bags import Bag
from fedslide.common.batches import Policy
from fedslide.common.classifier import Classifier
from fedslide.common.familiarity import TaskShape, distances
from fedslide.common.inference import embed
from fedslide.common.seeds import derive_seed
from fedslide.common.statistics import BatchStatistics, Scatter, sketch, square_root

Loader = Callable[[str], Bag]


def patient_weights(slides: Sequence[Slide]) -> Tensor:
    """`[patients, slides]`: times per-slide values, it gives each patient's average."""
    index = {patient: row for row, patient in enumerate(sorted(patients_of(slides)))}
    owners = torch.tensor([index[slide.patient] for slide in slides])
    shares = 1 / owners.bincount()[owners]
    return torch.sparse_coo_tensor(torch.stack([owners, torch.arange(len(slides))]), shares, check_invariants=False)


def patient_shares(slides: Sequence[Slide]) -> Tensor:
    """`[slides]`, summing to one for each patient."""
    return patient_weights(slides).sum(0).to_dense()


def _bags(slides: Sequence[Slide], load: Loader) -> Iterator[Bag]:
    return (load(slide.path) for slide in slides)


def describe(batch: Batch, load: Loader, matrix: Tensor, policy: Policy, secret: str) -> BatchStatistics:
    classes = grouped(batch.training, "label")
    width = len(matrix)
    region_sum = torch.zeros(width, width, dtype=torch.float64)
    patch_sum = torch.zeros(width)
    sketches, means = [], []
    for slides in classes.values():
        slide_sketches, slide_means = [], []
        for bag, share in zip(_bags(slides, load), patient_shares(slides).tolist(), strict=True):
            regions = bag.regions.to(matrix.device)
            slide_sketches.append(sketch(regions, matrix).cpu())
            slide_means.append(bag.regions.mean(0))
            if len(bag) > 1:
                residuals = regions - regions.mean(0)
                region_sum.add_((residuals.T @ residuals).cpu(), alpha=share / len(bag))
            if bag.patches is not None:
                patch_sum += share * (bag.patches - bag.regions[:, None]).square_().mean((0, 1))
        weights = patient_weights(slides)
        sketches.append(weights @ torch.stack(slide_sketches))
        means.append(weights @ torch.stack(slide_means))

    counts = tuple(len(patients) for patients in means)
    # A patient with two labels is still one patient.
    distinct = len(patients_of(batch.training))

    def summed(descriptors: list[Tensor], rank: int) -> tuple[Tensor, Scatter]:
        residuals = torch.cat([patients - patients.mean(0) for patients in descriptors])
        scatter = Scatter.cut(residuals, rank, sum(counts))
        spreads = (policy.mean_noise * (scatter.mean_variance / count) ** 0.5 for count in counts)
        noise = [
            _noise(secret, slides, residuals.shape[1], spread)
            for slides, spread in zip(classes.values(), spreads, strict=True)
        ]
        return torch.stack([patients.mean(0) for patients in descriptors]) + torch.stack(noise), scatter

    sketch_means, sketch_scatter = summed(sketches, policy.directions(distinct) if policy.sketch_scatter else 0)
    mean_rows, slide_scatter = summed(means, policy.directions(distinct))
    return BatchStatistics(
        task=batch.task,
        labels=tuple(classes),
        patients=counts,
        sketch_means=sketch_means,
        sketch_scatter=sketch_scatter,
        slide_means=mean_rows,
        slide_scatter=slide_scatter,
        region_scatter=Scatter.cut(square_root(region_sum), policy.directions(distinct, of_regions=True), sum(counts)),
        patch_variance=patch_sum / sum(counts) if batch.spec.patches else None,
        mean_noise=policy.mean_noise,
    )


def _noise(secret: str, slides: Sequence[Slide], width: int, spread: float) -> Tensor:
    """Asking again gives the same noise. Another spread gives another draw: one draw at two scales would cancel."""
    rounded, patients = f"{spread:.2g}", sorted(patients_of(slides))
    rng = np.random.default_rng([derive_seed(secret, part, width, rounded, *patients) for part in range(4)])
    return float(rounded) * torch.from_numpy(rng.standard_normal(width, np.float32))


def class_references(batch: Batch, load: Loader, network: Classifier) -> Tensor:
    """`[classes, width]`: the mean over each class's patients of their PPGD gradients."""
    classes = grouped(batch.training, "label").values()
    return torch.stack([(patient_weights(slides) @ embed(network, _bags(slides, load))).mean(0) for slides in classes])


def usual_distance(batch: Batch, load: Loader, shapes: Sequence[TaskShape]) -> float:
    shape = next(shape for shape in shapes if shape.task == batch.task)
    found = distances([shape], _bags(batch.training, load))
    return float((patient_weights(batch.training) @ found).mean())
