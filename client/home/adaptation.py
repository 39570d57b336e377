"""Moving a release towards one hospital's few labelled slides."""

from collections.abc import Callable, Sequence
from functools import partial

import torch

from fedslide.client.cohorts.patients import patient_means
from fedslide.client.cohorts.slide import Slide, grouped
from fedslide.common.bags import Bag
from fedslide.common.heads.protocol import Shots
from fedslide.common.model import Model
from fedslide.common.release.abstention import Thresholds
from fedslide.common.release.familiarity import TaskShape
from fedslide.common.release.fusion import Fusion


def adapted(model: Model, slides: Sequence[Slide], load: Callable[[str], Bag], device: torch.device) -> Model:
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
        thresholds=model.thresholds.replace(least_probability=Thresholds().least_probability, stated_accuracy=None),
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
