"""Fitting a stage's heads from noised totals."""

import logging
from collections.abc import Callable, Sequence
from typing import TypeVar

import torch
from torch import Tensor
from torch.nn.functional import pad

from fedslide.common.heads.closed_form import ClosedFormHead
from fedslide.common.heads.linear import ROUNDS, LinearHead
from fedslide.common.heads.network import NetworkHead
from fedslide.common.heads.partial import InheritedHead
from fedslide.common.heads.protocol import Head
from fedslide.common.methods.stand_ins import StandIns
from fedslide.common.methods.supplies import TEXT_PROTOTYPES
from fedslide.common.model import Model, Network
from fedslide.common.networks.classifier import Architecture
from fedslide.common.privacy.accountant import Promise
from fedslide.common.runtime.seeds import derive_seed
from fedslide.common.sums.batches import BatchName
from fedslide.common.sums.protocol import Over, Sum, Total
from fedslide.common.sums.statistics import BatchStatistics, counts_of, labels_of
from fedslide.server.exchange.messenger import Messenger
from fedslide.server.history.records import report
from fedslide.server.history.tensors import Checkpoint, NoisedSums
from fedslide.server.stages.collect import Collector
from fedslide.server.stages.fit import StageFitting
from fedslide.server.stages.noised import statistics
from fedslide.server.stages.noised.network import NETWORK_ROUNDS, Supplies, train_top, warm_up
from fedslide.server.stages.noised.totals import NoisedCollector
from fedslide.server.stages.plan import StagePlan
from fedslide.server.stages.train import starting_learner

H = TypeVar("H", bound=Head)
log = logging.getLogger(__name__)

REFERENCES_SHARE, DISTANCES_SHARE, SPREADS_SHARE = 0.01, 0.006, 0.012


class NoisedStageFitting(StageFitting):
    """The `NoisedFitting` of the heads' interface."""

    def __init__(self, plan: StagePlan, messenger: Messenger, on_round: Callable[[int], None]) -> None:
        super().__init__(Collector(plan, messenger), on_round)
        self._heads = plan.method.heads_under_noise()
        self._trains = NetworkHead in self._heads
        declared = statistics.ALL_SHARES + DISTANCES_SHARE + SPREADS_SHARE + REFERENCES_SHARE * self._trains
        self.totals = NoisedCollector(plan, messenger, declared + sum(head.budget_share for head in self._heads))
        self._exact = next((note.batches for note in plan.notes if not note.privacy), ())
        """The batches of the releases from before there was noise."""
        found = (plan.store.get(NoisedSums, number) for number in reversed(plan.lineage))
        self.earlier_sums = [sums for sums in found if sums]
        self._noised_references: dict[BatchName, Tensor] = {}
        self.checkpoint: Checkpoint | None = None
        self.warning = ""

    def candidate(self) -> Model:
        plan = self._plan
        report(plan.store, rounds=ROUNDS * (LinearHead in self._heads) + NETWORK_ROUNDS * self._trains)
        self._describe()
        asked = {}
        for head in self._heads:
            sums = head.sums(self)
            for wanted in sums:
                assert isinstance(wanted, Sum) and wanted.over == Over.CLASS, "under noise a head's sums are by class"
                asked[wanted.kind] = self.totals.total(wanted, head.budget_share / len(sums)).values
        self.own_sums: NoisedSums = self.own_sums.replace(by_class=asked)
        heads = [head.fit(self) for head in self._heads]
        return self._with_shapes(self._holding([*heads, *self._inherited()]))

    def _describe(self) -> None:
        plan, store = self._plan, self._plan.store
        self._statistics = {b.name: exact for b in self._exact if (exact := store.get(BatchStatistics, str(b.name)))}
        # These stay in the first noised stage's counts, so that the linear head learns them as it does new patients.
        untaught = [] if self.earlier_sums else list(self._statistics.values())
        for sums in self.earlier_sums:
            self._take_in(sums)
        tasks = sorted({batch.offer.task for batch in plan.stage.batches})
        earlier = list(self._statistics.values())
        found = statistics.estimate(self.totals.total, self.classes, tasks, earlier, plan.spec.width)
        self.own_sums = NoisedSums(statistics=tuple(found.batches), count_noise=found.count_noise)
        self._take_in(self.own_sums)
        self.totals.shares.forgo(found.unspent)
        self.count_noise = found.count_noise
        self.patients = self._counts(list(self._statistics.values()))
        self.newcomers, self._own = self._counts([*untaught, *found.batches]), self._counts(found.batches)
        doubt = sum(sums.count_noise * len(counts_of(sums.statistics)) for sums in (*self.earlier_sums, self.own_sums))
        self.totals.most_patients = 3 * (float(self.patients.sum()) + 6 * doubt)
        needed = statistics.patients_needed(plan.stage.epsilon, len(plan.stage.sites), plan.spec.width)
        if few := [batch.task for batch in found.batches if self._has_too_few(batch.task, needed)]:
            self.warning = (
                f"too few patients for a useful private release of {', '.join(few)}: "
                f"a task needs about {needed} in each of its classes"
            )
            log.info("Stage %d has %s.", plan.stage.number, self.warning)
        report(store, warning=self.warning)

    def _has_too_few(self, task: str, needed: int) -> bool:
        return float(self.patients[[name.task == task for name in self.classes]].mean()) < needed

    def _take_in(self, sums: NoisedSums) -> None:
        """A stage's statistics are of all its sites together, and so of no site's batch."""
        for index, batch in enumerate(sums.statistics):
            self._statistics[name := BatchName("", len(self._statistics))] = batch
            if sums.references:
                self._noised_references[name] = sums.references[index]

    def _counts(self, batches: Sequence[BatchStatistics]) -> Tensor:
        return labels_of(batches, self.classes).bincount(counts_of(batches), len(self.classes)).float()

    def _inherited(self) -> list[Head]:
        for head in self._plan.previous.heads if self._plan.previous else ():
            if isinstance(head, ClosedFormHead):
                rows = tuple(range(len(head.bias)))
                return [
                    InheritedHead(
                        **{**dict(head.to_score()), "rows": rows, "elsewhere": torch.zeros(len(self.classes))}
                    )
                ]
        return []

    def _holding(self, heads: Sequence[Head]) -> Model:
        plan = self._plan
        before, epsilons = plan.previous and plan.previous.privacy, plan.stage.epsilons or {}
        promise = Promise(
            epsilon=max([before.epsilon if before else 0, plan.stage.epsilon, *filter(None, epsilons.values())]),
            complete=before.complete if before else not plan.previous,
            waived_by=tuple(sorted({*(before.waived_by if before else ()), *(s for s in epsilons if not epsilons[s])})),
        )
        model = plan.model(heads, {*(plan.previous.contributors if plan.previous else ()), *epsilons})
        return model.replace(patients=tuple(self.patients.long().tolist()), privacy=promise)

    def earlier(self, kind: type[H]) -> H | None:
        heads = self._plan.previous.heads if self._plan.previous else ()
        return next((head for head in heads if isinstance(head, kind)), None)

    def total(self, wanted: Sum, share: float, rehearsed: float = 0, candidate: Model | None = None) -> Total:
        """Each of these is a round."""
        total = self.totals.total(wanted, share, rehearsed, candidate)
        self.totals.round += 1
        report(self._plan.store, round=self.totals.round)
        self._on_round(self.totals.round)
        return total

    def class_means(self, kind: type[Sum]) -> Tensor:
        parts = [sums.by_class[kind.kind] for sums in (*self.earlier_sums, self.own_sums)]
        parts += [self._class_totals(kind, self._exact)] if self._exact else []
        rows = [part.movedim(0, -1) for part in parts]
        total = torch.stack([pad(part, (0, len(self.classes) - part.shape[-1])) for part in rows]).sum(0)
        return (total / self.patients.clamp_min(max(1, 2 * self.count_noise))).movedim(-1, 0)

    def architecture(self) -> Architecture:
        """Stand-ins under noise have no patches to train a patch branch on."""
        is_new = not (self._plan.previous and self._plan.previous.network)
        return super().architecture().replace(patches=0) if is_new else super().architecture()

    def _references_of(self, name: BatchName) -> Tensor | None:
        return super()._references_of(name) if name.site else self._noised_references.get(name)

    def train(self) -> Network:
        plan, cpu = self._plan, torch.device("cpu")
        prototypes = self.prototypes() if TEXT_PROTOTYPES in plan.method.supplies else torch.zeros(0, 0)
        learner, _ = starting_learner(plan, self.architecture(), prototypes.shape[1])
        stand_ins = StandIns(self.population(), self.classes, "", cpu)
        supplies = Supplies(self.settings, learner, self.patients, prototypes, stand_ins, lambda _: None, cpu)
        seed = derive_seed(self.seed, "warm-up", plan.stage.number)
        warm_up(plan.method, supplies, seed)
        warm, share = self._holding([NetworkHead.of(learner.network)]), NetworkHead.budget_share / NETWORK_ROUNDS
        train_top(supplies, self.patients - self._own, lambda wanted: self.total(wanted, share, 0, warm), seed)
        self.checkpoint = Checkpoint(round=self.settings.rounds, weights=learner.to_vector(), classes=plan.classes)
        return Network.of(learner.network)

    def class_embeddings(self, head: Head) -> Tensor:
        """From stand-ins, which cost nothing."""
        assert isinstance(head, Network)
        batches = list(self._statistics.values())
        rows = counts_of(batches)[:, None] * torch.cat([self._means_of_stand_ins(n, head) for n in self._statistics])
        return rows.new_zeros(len(self.classes), rows.shape[1]).index_add_(0, labels_of(batches, self.classes), rows)
