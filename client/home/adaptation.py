"""Moving a release towards one hospital's few labelled slides."""

from collections.abc import Callable, Sequence
from functools import partial

import torch

from fedslide.client.cohorts.patients import patient_means
from fedslide.client.cohorts.slide import Slide, grouped
from fedslide.client.home.calibration import Judged, stated_accuracy
from fedslide.common.bags import Bag
from fedslide.common.heads.protocol import Shots
from fedslide.common.model import Model
from fedslide.common.release.calibration import NOTHING_IS_SURE, can_show
from fedslide.common.release.familiarity import TaskShape
from fedslide.common.release.fusion import Fusion
from fedslide.common.release.scorer import Scorer

FOLDS = 3
# How far the scale of the scores may be from the release's, before any patient is seen.
DOUBT = 0.27
UNKNOWN_CLASS = -12.0


def calibrated_at_home(
    model: Model,
    slides: Sequence[Slide],
    taught: Callable[[str], bool],
    load: Callable[[str], Bag],
    device: torch.device,
) -> Model:
    """The adapted model, with a temperature and a threshold from copies that were adapted without each patient.

    Patients who `taught` the release would flatter it, and do not count.
    """
    whole = adapted(model, slides, load, device)
    # Dealt out class by class, so that each copy has most of every class.
    fair = [slide for slide in sorted(slides, key=lambda s: (s.class_name.key, s.patient)) if not taught(slide.patient)]
    fold_of = {patient: index % FOLDS for index, patient in enumerate(dict.fromkeys(slide.patient for slide in fair))}
    if len(fold_of) < FOLDS or not can_show(stated_accuracy(model.thresholds), len(fold_of)):
        return whole
    outputs = torch.full((len(fair), len(whole.classes)), UNKNOWN_CLASS)
    for fold in range(FOLDS):
        copy = adapted(model, [slide for slide in slides if fold_of.get(slide.patient) != fold], load, device)
        scorer, columns = Scorer(copy, device), [whole.classes.index(name) for name in copy.classes]
        for row, slide in enumerate(fair):
            if fold_of[slide.patient] == fold:
                outputs[row, columns] = scorer.log_probabilities(scorer.describe([load(slide.path)]))[0]
    judged = Judged(fair, torch.tensor([whole.classes.index(slide.class_name) for slide in fair]))
    scale = float(judged.weights(outputs[None], [1], DOUBT))
    thresholds = judged.thresholds((scale * outputs).log_softmax(1), model.thresholds)
    fusion = whole.fusion.replace(temperature=whole.fusion.temperature / scale)
    return whole.replace(fusion=fusion, thresholds=thresholds, calibrated=thresholds.stated_accuracy is not None)


def adapted(model: Model, slides: Sequence[Slide], load: Callable[[str], Bag], device: torch.device) -> Model:
    """It is not calibrated, so none of its answers is `ok`."""
    by_class = [own for of_task in grouped(slides, "task").values() for own in grouped(of_task, "label").values()]
    classes = tuple(dict.fromkeys([*model.classes, *(own[0].class_name for own in by_class)]))
    new = classes[len(model.classes) :]
    kin = torch.tensor([float(old.task == name.task) for name in new for old in model.classes]).view(
        -1, len(model.classes)
    )
    shots = partial(
        Shots,
        [partial(load, slide.path) for slide in slides],
        [classes.index(slide.class_name) for slide in slides],
        torch.tensor([classes.index(own[0].class_name) for own in by_class]),
        kin=kin / kin.sum(1, keepdim=True),
        device=device,
    )
    heads, fusion = [], model.fusion
    for index, head in enumerate(model.heads):
        describe = head.to(device).describe
        head, earned = head.adapted(
            shots([patient_means(own, describe(load(s.path) for s in own)) for own in by_class])
        )
        heads.append(head)
        if earned and len(model.heads) > 1:
            fusion = Fusion(shares=fusion.shares).giving(index, earned)
    return model.replace(
        classes=classes,
        patients=model.patients + (0,) * len(new),
        heads=tuple(heads),
        fusion=fusion,
        shapes=tuple(_with_own_means(shape, by_class, load) for shape in model.shapes),
        thresholds=model.thresholds.replace(least_probability=NOTHING_IS_SURE, stated_accuracy=None),
        local=True,
        calibrated=False,
    )


def _with_own_means(shape: TaskShape, classes: Sequence[Sequence[Slide]], load: Callable[[str], Bag]) -> TaskShape:
    """This hospital's slides become familiar: its own class means, and the known ones moved by its offset."""
    own = [
        torch.stack([load(s.path).regions.mean(0) for s in slides]).mean(0)
        for slides in classes
        if slides[0].task == shape.task
    ]
    if not own:
        return shape
    means = torch.stack(own)
    offset = (means - shape.means[torch.cdist(means, shape.means).argmin(1)]).mean(0)
    return shape.replace(means=torch.cat([shape.means, shape.means + offset, means]))
