"""The home model: a release, and a head fitted to one site's own patients without noise. It never leaves the site."""

from collections.abc import Collection, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from fedslide.client.cohorts.apart import Apart
from fedslide.client.cohorts.loader import key_of
from fedslide.client.cohorts.patients import patient_means
from fedslide.client.cohorts.slide import Slide, patients_of
from fedslide.client.home.calibration import Judged
from fedslide.common.heads.moments import SCALE, Moments
from fedslide.common.heads.partial import HomeHead
from fedslide.common.model import Model
from fedslide.common.release.familiarity import TaskShape, distances
from fedslide.common.release.fusion import Fusion
from fedslide.common.release.scorer import Scorer
from fedslide.common.runtime.seeds import derive_seed
from fedslide.common.sums.scatter import Scatter
from fedslide.common.sums.sketch import Directions, fingerprint, sketch_matrix, sketches_of
from fedslide.common.tasks.task import ClassName

FEWEST_PATIENTS, FOLDS = 20, 5
# Rare classes' means are rough, and so lie far from their slides. A negative prior makes up for that.
SHRINKAGE, PRIOR_STRENGTH, GREATEST_LOG_ODDS = 1.0, -0.15, 6
# The weight of the release, and of the site's own head, before any patient is seen, and how far it may be from that.
USUAL_WEIGHT, DOUBT = 0.5, 0.09
# A release does better on the patients that taught it than it will on others, so at a large site it keeps only
# this share of its weight. At a site of so many patients, it keeps the root of that.
AFTER_FLATTERY, MIDDLING_SITE = 0.2, 100
# What a class loses for never having been seen here, where its task has, and where it has not. With more, the
# release could not name it.
NEVER_SEEN, TASK_NEVER_SEEN = 2.0, 0.6
SLIDES_FOR_A_DISTANCE = 48


class _Own(NamedTuple):
    slides: Sequence[Slide]
    labels: Tensor
    sketches: Tensor

    def where(self, chosen: Tensor) -> "_Own":
        slides = [slide for slide, kept in zip(self.slides, chosen.tolist(), strict=True) if kept]
        return _Own(slides, self.labels[chosen], self.sketches[chosen])


def home_model(
    release: Model, slides: Sequence[Slide], taught: Collection[str], apart: Apart, seed: int, device: torch.device
) -> Model | None:
    """None where the site has too few patients to help. `taught` are the patients that the release trained on."""
    slides = [slide for slide in slides if slide.class_name in release.classes]
    if not _are_enough(slides):
        return None
    matrix, scorer = sketch_matrix(release.spec.width, seed), Scorer(release, device)
    on_device = matrix.to(device)
    sketches = apart.kept(key_of(fingerprint(matrix)), slides, lambda bag: sketches_of([bag], on_device)[0])
    # Nothing here leaves the site, so a network may take the bags together.
    released = scorer.log_probabilities(
        [
            apart.descriptors(scorer, index, slides) if head.describes_apart else head.describe(apart.bags(slides))
            for index, head in enumerate(scorer.heads)
        ]
    )
    readable = torch.tensor([slide.path not in apart.unreadable for slide in slides])
    labels = torch.tensor([release.classes.index(slide.class_name) for slide in slides])
    own, released = _Own(slides, labels, sketches).where(readable), released[readable]
    if not _are_enough(own.slides):
        return None

    def solved(part: _Own) -> HomeHead:
        return _solved(part, matrix, release.classes)

    # Each patient is scored by a head that has not seen them.
    order = sorted(patients_of(own.slides), key=lambda patient: derive_seed(seed, "home", patient))
    fold_of = {patient: index % FOLDS for index, patient in enumerate(order)}
    folds, scores = torch.tensor([fold_of[slide.patient] for slide in own.slides]), torch.zeros_like(released)
    for fold in range(FOLDS):
        head = solved(own.where(folds != fold))
        scores[folds == fold] = head.scores(own.sketches[folds == fold])

    # Noise keeps a release from fitting its own patients far better than others. Without it they are no guide at all.
    is_private = bool(release.privacy and release.privacy.complete)
    fair = torch.tensor([is_private or slide.patient not in taught for slide in own.slides])
    judged, parts = Judged(*own.where(fair)[:2]), torch.stack([released, scores])[:, fair]
    kept = AFTER_FLATTERY ** (len(order) / (len(order) + MIDDLING_SITE)) if is_private else 1
    weights = judged.weights(parts, [USUAL_WEIGHT] * 2, DOUBT) * torch.tensor([kept, 1])
    weights *= judged.weights(torch.tensordot(weights, parts, 1)[None], [1], 3 * DOUBT)
    of_release, of_home = weights.tolist()
    thresholds = judged.thresholds(torch.tensordot(weights, parts, 1).log_softmax(1), release.thresholds)
    return release.replace(
        heads=(*release.heads, solved(own).to_score()),
        fusion=Fusion.of([*(of_release * weight for weight in release.fusion.weights), of_home]),
        shapes=tuple(_at_home(shape, own.slides, apart) for shape in release.shapes)
        if release.privacy
        else release.shapes,
        thresholds=thresholds,
        calibrated=thresholds.stated_accuracy is not None,
        local=True,
    )


def _are_enough(slides: Sequence[Slide]) -> bool:
    return len(patients_of(slides)) >= FEWEST_PATIENTS and len({slide.class_name for slide in slides}) > 1


def _solved(own: _Own, matrix: Directions, classes: Sequence[ClassName]) -> HomeHead:
    rows = own.labels.unique().tolist()
    by_class = [patient_means(part.slides, part.sketches) for part in (own.where(own.labels == row) for row in rows)]
    residuals = torch.cat([patients - patients.mean(0) for patients in by_class])
    moments = Moments(
        means=torch.stack([patients.mean(0) for patients in by_class]),
        scatter=Scatter.total([Scatter(directions=residuals, remainder=0, count=len(residuals))]),
        shrinkage=SHRINKAGE,
        allowances=torch.zeros(len(rows)),
        priors=PRIOR_STRENGTH * SCALE * torch.tensor([len(patients) for patients in by_class]).log(),
        greatest_margin=GREATEST_LOG_ODDS * SCALE,
    )
    held = {classes[row].task for row in rows}
    elsewhere = -torch.tensor([NEVER_SEEN if name.task in held else TASK_NEVER_SEEN for name in classes])
    return HomeHead.solve(matrix, moments, rows=tuple(rows), elsewhere=elsewhere)


def _at_home(shape: TaskShape, slides: Sequence[Slide], apart: Apart) -> TaskShape:
    """Noised means may be far from any real slide, so the site's own are added, and its own slides are usual."""
    slides = [slide for slide in slides if slide.task == shape.task]
    if len(patients_of(slides)) < FEWEST_PATIENTS / 2:
        return shape
    rows, labels = apart.rows(slides), np.array([slide.label for slide in slides])
    means = torch.stack([rows[torch.from_numpy(labels == label)].mean(0) for label in np.unique(labels)])
    shape = shape.replace(means=torch.cat([shape.means, means]))
    sample = slides[:: len(slides) // SLIDES_FOR_A_DISTANCE + 1]
    return shape.replace(usual=shape.usual + float(distances([shape], apart.bags(sample)).median()))
