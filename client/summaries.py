"""The aggregates that a site computes from its bags: cohort statistics, references and validation scores."""

from collections.abc import Callable, Iterator, Sequence

import torch
from torch import Tensor

from fedslide.client.cohorts.slide import Slide, grouped, patients_of
from fedslide.client.state import Batch, Group
from fedslide.common.bags import Bag
from fedslide.common.classifier import Classifier
from fedslide.common.fusion import GRID
from fedslide.common.inference import Scorer, embed
from fedslide.common.messages import GroupScore
from fedslide.common.statistics import BatchStatistics, Scatter, sketch, square_root
from fedslide.common.tasks.task import ClassName

PATIENTS_PER_DIRECTION = 5
PATIENTS_FOR_ANY_DIRECTION = 20

Loader = Callable[[str], Bag]


def patient_weights(slides: Sequence[Slide]) -> Tensor:
    """`[patients, slides]`: times per-slide values, it gives each patient's average."""
    index = {patient: row for row, patient in enumerate(sorted(patients_of(slides)))}
    owners = torch.tensor([index[slide.patient] for slide in slides])
    shares = 1 / owners.bincount()[owners]
    return torch.sparse_coo_tensor(torch.stack([owners, torch.arange(len(slides))]), shares, check_invariants=False)


def _shares(slides: Sequence[Slide]) -> Tensor:
    """`[slides]`, summing to one for each patient."""
    return patient_weights(slides).sum(0).to_dense()


def _bags(slides: Sequence[Slide], load: Loader) -> Iterator[Bag]:
    return (load(slide.path) for slide in slides)


def describe(batch: Batch, load: Loader, matrix: Tensor) -> BatchStatistics:
    classes = grouped(batch.training, "label")
    width = len(matrix)
    region_sum = torch.zeros(width, width, dtype=torch.float64)
    patch_sum = torch.zeros(width)
    sketches, means = [], []
    for slides in classes.values():
        slide_sketches, slide_means = [], []
        for bag, share in zip(_bags(slides, load), _shares(slides).tolist(), strict=True):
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
    rank = distinct // PATIENTS_PER_DIRECTION if distinct >= PATIENTS_FOR_ANY_DIRECTION else 0

    def within_class(classes: list[Tensor]) -> Scatter:
        return Scatter.cut(torch.cat([patients - patients.mean(0) for patients in classes]), rank, sum(counts))

    return BatchStatistics(
        task=batch.task,
        labels=tuple(classes),
        patients=counts,
        sketch_means=torch.stack([patients.mean(0) for patients in sketches]),
        sketch_scatter=within_class(sketches),
        slide_means=torch.stack([patients.mean(0) for patients in means]),
        slide_scatter=within_class(means),
        region_scatter=Scatter.cut(square_root(region_sum), rank, sum(counts)),
        patch_variance=patch_sum / sum(counts) if batch.spec.patches else None,
    )


def class_references(batch: Batch, load: Loader, network: Classifier) -> Tensor:
    """`[classes, width]`: the mean over each class's patients of their PPGD gradients."""
    classes = grouped(batch.training, "label").values()
    return torch.stack([(patient_weights(slides) @ embed(network, _bags(slides, load))).mean(0) for slides in classes])


def score_group(group: Group, load: Loader, scorer: Scorer, classes: Sequence[ClassName]) -> GroupScore:
    scores = scorer(_bags(group.slides, load))
    truth = torch.tensor([classes.index(slide.class_name) for slide in group.slides])
    probabilities = torch.stack([fusion.log_probabilities(scores) for fusion in GRID]).exp()
    shares = _shares(group.slides)
    return GroupScore(
        task=group.task,
        patients=len(patients_of(group.slides)),
        brier=(probabilities - torch.eye(len(classes))[truth]).square().sum(2) @ shares,
        correct=(probabilities.argmax(2) == truth).float() @ shares,
    )
