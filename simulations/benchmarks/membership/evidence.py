"""One simulated federation as its coordinator saw it, and the patients that it is tested on."""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field

import torch
from torch import Tensor

from fedslide.client.batches.records import Batch
from fedslide.client.cohorts.cache import Cache
from fedslide.client.cohorts.patients import patient_weights
from fedslide.client.cohorts.slide import Slide, grouped, patients_of
from fedslide.common.bags import Bag
from fedslide.common.exchange import messages
from fedslide.common.exchange.flower_private import from_wire
from fedslide.common.methods.table import METHODS
from fedslide.common.model import Model
from fedslide.common.storage.store import Store
from fedslide.common.sums.batches import BatchName, Policy
from fedslide.common.sums.statistics import BatchStatistics
from fedslide.common.sums.weight_change import WeightChange
from fedslide.server.history.records import Federation, Stage
from fedslide.simulations.federations.local import LocalFederation
from fedslide.simulations.studies.study import Study


@dataclass(frozen=True)
class Lineup:
    """One class of one batch, and the same site's patients of that class who are in no batch."""

    batch: BatchName
    row: int
    """The class's, in the batch's statistics."""
    slides: list[Slide]
    is_member: Tensor
    """For each patient, in order of id."""

    def of_patients(self, values: Tensor) -> Tensor:
        return patient_weights(self.slides) @ values


@dataclass
class SeenRound:
    weights: Tensor
    changes: dict[str, Tensor] = field(default_factory=dict)


@dataclass
class Evidence:
    store: Store
    model: Model
    statistics: dict[BatchName, BatchStatistics]
    plans: dict[int, messages.TrainingPlan]
    rounds: dict[int, dict[int, SeenRound]]
    """By stage and round."""
    lineups: list[Lineup]
    load: Callable[[str], Bag]

    def stage_of(self, batch: BatchName) -> int:
        return next(stage.number for stage in self.store.all(Stage) if batch in (each.name for each in stage.batches))


def federation_for(study: Study, method: str, policy: Policy, epsilon: float | None = None) -> LocalFederation:
    chosen, cpu = Federation(method=method, settings=METHODS[method].defaults), torch.device("cpu")
    return LocalFederation(chosen, METHODS[method], study.tasks, policy, cpu, Cache(), epsilon)


def teach(federation: LocalFederation, study: Study, training: list[Slide]) -> Model:
    for moment in study.timeline.moments(training):
        federation.add(moment.slides, study.spec)
        model = federation.settle()
    assert model is not None
    return model


def lineups_of(federation: LocalFederation, model: Model, others: list[Slide]) -> list[Lineup]:
    lineups = []
    for name in model.batches:
        batch = federation.registries[name.site].store.require(Batch, name.number)
        for row, members in enumerate(grouped(batch.training, "label").values()):
            if outside := [s for s in others if (s.site, s.class_name) == (name.site, members[0].class_name)]:
                inside, slides = patients_of(members), [*members, *outside]
                lineups.append(
                    Lineup(name, row, slides, torch.tensor([p in inside for p in sorted(patients_of(slides))]))
                )
    return lineups


def gather(study: Study, training: list[Slide], others: list[Slide], method: str, policy: Policy) -> Evidence:
    """Without noise."""
    federation = federation_for(study, method, policy)
    plans: dict[int, messages.TrainingPlan] = {}
    rounds: dict[int, dict[int, SeenRound]] = defaultdict(dict)

    def overhear(site: str, asked: bytes, answered: bytes) -> None:
        request = from_wire(asked)
        if request.metadata.message_type == messages.TrainingPlan.message_type:
            plan = messages.unpack(request, messages.TrainingPlan)
            plans[plan.stage] = plan
        elif request.metadata.message_type == messages.Collect.message_type and isinstance(
            sent := messages.unpack(request, messages.Collect).sums[0], WeightChange
        ):
            seen = rounds[sent.stage].setdefault(sent.round, SeenRound(sent.weights))
            seen.changes[site] = dict(messages.unpack(from_wire(answered), messages.Subtotals).of_sums[0][0])["total"]

    federation.overhear(overhear)
    model = teach(federation, study, training)
    statistics = {name: federation.store.require(BatchStatistics, str(name)) for name in model.batches}
    return Evidence(
        federation.store, model, statistics, plans, rounds, lineups_of(federation, model, others), federation.cache.bag
    )
