"""Fitting a stage's heads, and putting them together as a candidate."""

from collections.abc import Callable, Mapping, Sequence
from typing import TypeVar

import torch
from torch import Tensor

from fedslide.common.bags import Bag
from fedslide.common.heads.protocol import Head
from fedslide.common.model import Model, Network
from fedslide.common.networks.classifier import Architecture
from fedslide.common.networks.inference import embed
from fedslide.common.networks.table import architecture_for
from fedslide.common.release.shapes import task_shape
from fedslide.common.runtime.seeds import derive_seed
from fedslide.common.storage.tensor_records import TensorRecord
from fedslide.common.sums.batches import BatchName
from fedslide.common.sums.population import Population, population_of
from fedslide.common.sums.protocol import Sum
from fedslide.common.sums.references import Embeddings
from fedslide.common.sums.statistics import BatchStatistics
from fedslide.common.tasks.task import ClassName
from fedslide.server.aggregation.weights import magnifying
from fedslide.server.history.records import Contribution
from fedslide.server.history.tensors import BatchSums, References
from fedslide.server.stages.collect import Collector
from fedslide.server.stages.prototypes import prototype_buffer
from fedslide.server.stages.train import train, trainers_of

R = TypeVar("R", bound=TensorRecord)
STAND_INS_FOR_A_MEAN = 256


class StageFitting:
    """The `Fitting` of the heads' interface."""

    def __init__(self, collector: Collector, on_round: Callable[[int], None]) -> None:
        self._collector, self._plan, self._on_round = collector, collector.plan, on_round
        plan = collector.plan
        self.classes: Sequence[ClassName] = plan.classes
        self.spec, self.settings, self.seed = plan.spec, plan.settings, plan.federation.seed
        self._statistics: dict[BatchName, BatchStatistics] = {}
        self._has_trained = False
        self.references: dict[BatchName, Tensor] = {}
        """Of the stage's own batches, once a head has asked for them."""

    def candidate(self) -> Model:
        method = self._plan.method
        # Where a head and a supply want the same kind of sum, the head's serves both.
        sums = {each.kind: each for supply in method.supplies for each in supply.sums(self)}
        sums |= {each.kind: each for head in method.heads for each in head.sums(self)}
        self._collector.store_once(list(sums.values()))
        self._statistics = self._collector.statistics()
        return self._with_shapes(self._holding([head.fit(self) for head in method.heads]))

    def _with_shapes(self, model: Model) -> Model:
        batches = self._statistics.values()
        shapes = (
            task_shape([batch for batch in batches if batch.task == task.name]) for task in model.tasks if batches
        )
        return model.replace(shapes=tuple(shapes))

    def _holding(self, heads: Sequence[Head]) -> Model:
        plan = self._plan
        contributors = set(plan.previous.contributors if plan.previous else ())
        if self._has_trained:
            contributors |= {*(trainers_of(plan) if plan.taught else ()), *(name.site for name in plan.stage.dropped)}
        return plan.model(heads, contributors)

    def once(self, kind: type[R], make: Callable[[], R]) -> R:
        if not self._plan.store.has(kind):
            self._plan.store.put(make())
        return self._plan.store.require(kind)

    def class_means(self, kind: type[Sum]) -> Tensor:
        totals = self._class_totals(kind, self._plan.batches)
        return (totals.movedim(0, -1) / torch.tensor(self._plan.patients)).movedim(-1, 0)

    def _class_totals(self, kind: type[Sum], batches: Sequence[Contribution]) -> Tensor:
        stored = (self._plan.store.require(BatchSums, str(batch.name)) for batch in batches)
        return self._by_class(
            torch.stack([each.total for sums in stored for each in sums.subtotals[kind.kind]]), batches
        )

    def _by_class(self, rows: Tensor, batches: Sequence[Contribution]) -> Tensor:
        """Sums the rows, of which there is one for each class of each batch."""
        names = (ClassName(batch.offer.task, label) for batch in batches for label in batch.offer.patients)
        labels = torch.tensor([self.classes.index(name) for name in names])
        return rows.new_zeros(len(self.classes), *rows.shape[1:]).index_add_(0, labels, rows)

    def statistics(self) -> Mapping[BatchName, BatchStatistics]:
        return self._statistics

    def prototypes(self) -> Tensor:
        return prototype_buffer(self._plan.store, self._plan.federation.text_encoder, self._plan.tasks, self.classes)

    def architecture(self) -> Architecture:
        if (previous := self._plan.previous) and previous.network:
            return previous.network.architecture
        architecture = architecture_for(self._plan.method.network, self.spec, self.settings.width)
        return magnifying(architecture, list(self._statistics.values())) if self._statistics else architecture

    def population(self) -> Population:
        width, references = self.architecture().width, []
        for name, statistics in self._statistics.items():
            known = self._references_of(name)
            references.append(torch.zeros(len(statistics.labels), width) if known is None else known)
        sites = [name.site for name in self._statistics]
        return population_of(sites, list(self._statistics.values()), references, self.classes)

    def _references_of(self, name: BatchName) -> Tensor | None:
        plan, stored = self._plan, self._plan.store.get(References, str(name))
        is_earlier = any(batch.name == name for batch in plan.earlier)
        return stored.means if stored and is_earlier and stored.release in (0, *plan.lineage) else None

    def train(self) -> Network:
        self._has_trained = True
        supplied = {name: value for supply in self._plan.method.supplies for name, value in supply.fields(self).items()}
        return train(self._collector, self.architecture(), supplied, self._on_round)

    def class_embeddings(self, head: Head) -> Tensor:
        assert isinstance(head, Network)
        wanted, plan = Embeddings(width=head.architecture.width), self._plan
        for name, (subtotals,) in self._collector.of_each_batch(
            [wanted], plan.to_assess(), self._holding([head])
        ).items():
            self.references[name] = torch.stack([subtotal.total / subtotal.patients for subtotal in subtotals])
        means = [
            self.references[b.name] if b.name in self.references else self._sealed_means(b, head) for b in plan.batches
        ]
        patients = torch.tensor([count for batch in plan.batches for count in batch.offer.patients.values()])
        return self._by_class(patients[:, None] * torch.cat(means), plan.batches)

    def _sealed_means(self, batch: Contribution, network: Network) -> Tensor:
        """Under a network that has changed since, they come from stand-ins."""
        if not self._has_trained:
            stored = self._plan.store.get(References, str(batch.name))
            return stored.means if stored else torch.zeros(len(batch.offer.patients), network.architecture.width)
        return self._means_of_stand_ins(batch.name, network)

    def _means_of_stand_ins(self, name: BatchName, network: Network) -> Tensor:
        statistics, built = self._statistics[name], network.build()
        generator = torch.Generator().manual_seed(derive_seed(self.seed, "class means", *name))
        noise = statistics.slide_scatter.draw(STAND_INS_FOR_A_MEAN, generator)
        return torch.stack([embed(built, map(Bag, (mean + noise)[:, None])).mean(0) for mean in statistics.slide_means])
