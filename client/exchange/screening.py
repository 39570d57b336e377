"""Checks on what the coordinator sends, before a site works on any of it."""

import math

import torch

from fedslide.common.encoders.feature_spec import FeatureSpec
from fedslide.common.exchange import messages
from fedslide.common.methods.protocol import Methods
from fedslide.common.runtime import limits
from fedslide.common.settings import Settings
from fedslide.common.storage.tensor_records import check_tensor

WIDEST_NETWORK = 2048
# More than this would tie a hospital's machine up for days, or fill its memory.
MOST = {
    "local_epochs": 1000,
    "min_steps": 100_000,
    "bags_per_step": 4096,
    "replays_per_step": 4096,
    "stand_ins_per_step": 4096,
    "bags_per_centre": 1024,
    "buffer_regions": 10_000_000,
}


def check_request(request: messages.Request, spec: FeatureSpec | None, methods: Methods) -> None:
    """`spec` is that of the site's own batches, if it has any. Raises ValueError."""
    if not request.is_finite():
        raise ValueError("it holds numbers that are not finite")
    if isinstance(request, messages.TrainingPlan):
        _check_method(request.method, request.settings, methods)
        _check_training_plan(request, spec)
    elif isinstance(request, messages.Release):
        request.model.check()
        _check_method(request.model.method, request.settings, methods)
    elif isinstance(request, messages.Collect):
        if model := request.candidate:
            model.check()
            _check_method(model.method, Settings(), methods)
        if request.noise:
            _check_noise(request, request.noise)
        if spec:
            if model and model.spec.width != spec.width:
                raise ValueError("the model is for features of another width")
            for wanted in request.sums:
                wanted.check_request(spec.width)


def _check_noise(request: messages.Collect, noise: messages.Noise) -> None:
    if not 0 < 8 * math.prod(request.shape) <= limits.MESSAGE_BYTES:
        raise ValueError("its sum is too large")
    if not len(noise.fractions) == len(request.batches) == len(set(request.batches)):
        raise ValueError("its batches and their shares do not match")
    if request.candidate and request.candidate.classes != noise.classes:
        raise ValueError("its classes are not its model's")
    for part in ("key", "identity"):
        if len({getattr(peer, part) for peer in noise.peers}) < len(noise.peers):
            raise ValueError("it names a site twice")
    for peer in noise.peers:
        peer.check()


def _check_method(name: str, settings: Settings, methods: Methods) -> None:
    if name not in methods:
        raise ValueError("its method is not installed here")
    if over := [key for key, most in MOST.items() if getattr(settings, key) > most]:
        raise ValueError(f"{over[0]} is over this site's limit of {MOST[over[0]]:,}")


def _check_training_plan(plan: messages.TrainingPlan, spec: FeatureSpec | None) -> None:
    architecture, classes = plan.architecture, len(plan.classes)
    if (
        (spec and architecture.features != spec.width)
        or architecture.width > WIDEST_NETWORK
        or len(architecture.centre) not in (0, architecture.features)
    ):
        raise ValueError("its network does not fit this site's features, or is too wide")
    if not len(set(plan.classes)) == len(plan.patients) == classes <= limits.CLASSES:
        raise ValueError("its classes and counts do not match")
    if plan.prototypes is not None and (plan.prototypes.ndim != 2 or len(plan.prototypes) < classes):
        raise ValueError("it lacks a prototype for some class")
    if population := plan.population:
        rows, width = len(population.sites), architecture.features
        check_tensor("the stand-ins' labels", population.labels, rows, dtype=torch.int64)
        check_tensor("the stand-ins' counts", population.patients, rows, dtype=torch.int64)
        check_tensor("the stand-ins' means", population.means, rows, width)
        check_tensor("the stand-ins' references", population.references, rows, architecture.width)
        if (
            set(population.labels.tolist()) != set(range(classes))
            or population.variation.keys() != {name.task for name in plan.classes}
            or population.patients.min() < 1
        ):
            raise ValueError("its stand-ins are not of its classes")
        for variation in population.variation.values():
            variation.slides.check(width)
            variation.regions.check(width)
