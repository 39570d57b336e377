"""A stage's rounds of training. The weights are stored after each, so that a stage resumes."""

from collections import defaultdict
from collections.abc import Callable, Mapping
from typing import Any

from fedslide.common.exchange import messages
from fedslide.common.model import Network
from fedslide.common.networks.classifier import Architecture
from fedslide.common.networks.learner import Learner
from fedslide.common.sums.weight_change import WeightChange
from fedslide.server.aggregation.weights import average
from fedslide.server.history.records import report
from fedslide.server.history.tensors import Checkpoint
from fedslide.server.stages.collect import Collector
from fedslide.server.stages.plan import StagePlan


def trainers_of(plan: StagePlan) -> dict[str, float]:
    """The sites that train, and the weight of each in the average."""
    rehearsal = plan.method.rehearsal_share(plan.settings)
    rehearsed = [batch for batch in plan.earlier if rehearsal and batch.site in plan.stage.sites]
    weights: dict[str, float] = defaultdict(float)
    for batches, share in ((plan.taught, 1 - rehearsal), (rehearsed, rehearsal)):
        patients = sum(batch.patients for batch in batches)
        for batch in batches:
            weights[batch.site] += share * batch.patients / patients
    return weights


def train(
    collector: Collector, architecture: Architecture, supplied: Mapping[str, Any], on_round: Callable[[int], None]
) -> Network:
    plan = collector.plan
    store, stage, trainers = plan.store, plan.stage, trainers_of(plan)
    training = messages.TrainingPlan(
        stage=stage.number,
        lineage=plan.lineage,
        method=plan.federation.method,
        settings=plan.settings,
        seed=plan.federation.seed,
        architecture=architecture,
        classes=plan.classes,
        patients=plan.patients,
        sites=max(len(trainers), 1),
        **supplied,
    )
    learner, done = starting_learner(plan, architecture, training.text_width)
    state = Checkpoint(round=done, weights=learner.to_vector(), classes=plan.classes)
    if not plan.taught:  # What was withdrawn came last, or the other batches' sites are away.
        with plan.saving():
            store.put(state, stage.number)
        return Network.of(learner.network)
    own = {site: tuple(batch.offer.number for batch in plan.taught if batch.site == site) for site in trainers}
    collector.messenger.ask({site: training.replace(batches=own[site]) for site in trainers}, messages.Done)
    for number in range(state.round + 1, plan.settings.rounds + 1):
        wanted = WeightChange(stage=stage.number, round=number, weights=state.weights)
        (subtotals,) = collector.collect([wanted], plan.taught, trainers)
        changes = {site: subtotal.total for site, subtotal in zip(sorted(trainers), subtotals, strict=True)}
        state = state.replace(round=number, weights=state.weights + average(changes, trainers))
        with plan.saving():
            store.put(state, stage.number)
        report(store, round=number)
        on_round(number)
    learner.load_vector(state.weights)
    return Network.of(learner.network)


def starting_learner(plan: StagePlan, architecture: Architecture, text_width: int) -> tuple[Learner, int]:
    """With the number of rounds that are done. A class goes when the only site that had it is lost."""
    seed, store = plan.federation.seed, plan.store
    stored = store.get(Checkpoint, plan.stage.number)
    done, classes, weights = 0, plan.old_classes, None
    if stored:
        done, classes, weights = stored.round, stored.classes or plan.classes, stored.weights
    elif plan.previous:
        weights = plan.method.first_weights(store.require(Checkpoint, plan.previous.release).weights)
    learner = Learner.seeded(architecture, text_width, seed)
    learner.network.grow(classes, seed)
    if weights is not None:
        learner.load_vector(weights)
    learner.network.keep_rows([row for row, name in enumerate(classes) if name in plan.classes])
    learner.network.grow([name for name in plan.classes if name not in classes], seed)
    return learner, done
