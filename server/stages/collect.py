"""The one place where the coordinator asks for sums, and screens them."""

from collections.abc import Collection, Sequence
from typing import Any

from fedslide.common.exchange import messages
from fedslide.common.model import Model
from fedslide.common.sums.batches import BatchName
from fedslide.common.sums.protocol import AnySum, Expected, Over, Subtotal
from fedslide.common.sums.statistics import BatchStatistics, CohortStatistics
from fedslide.server.aggregation.outliers import outliers
from fedslide.server.exchange.messenger import Cause, Loss, Messenger, SitesLostError
from fedslide.server.history.records import Contribution, Vouched
from fedslide.server.history.tensors import BatchSums
from fedslide.server.stages.plan import StagePlan


class Collector:
    def __init__(self, plan: StagePlan, messenger: Messenger) -> None:
        self.plan, self.messenger = plan, messenger

    def collect(
        self,
        sums: Sequence[AnySum[Any]],
        batches: Sequence[Contribution] = (),
        sites: Collection[str] | None = None,
        candidate: Model | None = None,
        against: int = 0,
    ) -> list[list[Any]]:
        """Each sum's subtotals, in order of site and then of `batches`, whose sites are asked by default."""
        sites = {batch.site for batch in batches} if sites is None else sites
        light = candidate and candidate.replace(heads=tuple(head.to_score() for head in candidate.heads))
        names = tuple(batch.name for batch in batches)
        request = messages.Collect(sums=tuple(sums), batches=names, candidate=light, against=against)

        def screen(site: str, reply: messages.Subtotals) -> None:
            for wanted, subtotals in zip(sums, reply.of_sums, strict=True):
                kind = BatchStatistics if isinstance(wanted, CohortStatistics) else Subtotal
                if not all(isinstance(subtotal, kind) for subtotal in subtotals):
                    raise ValueError("it is malformed")
                asked = self.plan.batches if wanted.over == Over.VALIDATION else batches
                wanted.screen(
                    subtotals, Expected([b.offer for b in asked if b.site == site], self.plan.settings, len(sites))
                )

        replies = self.messenger.ask(dict.fromkeys(sites, request), messages.Subtotals, screen).values()
        return [[subtotal for reply in replies for subtotal in reply.of_sums[index]] for index in range(len(sums))]

    def of_each_batch(
        self, sums: Sequence[AnySum[Any]], batches: Sequence[Contribution], candidate: Model | None = None
    ) -> dict[BatchName, list[list[Any]]]:
        """For each batch, each sum's subtotals."""
        batches = sorted(batches, key=lambda batch: batch.name)
        found = [iter(subtotals) for subtotals in self.collect(sums, batches, None, candidate)] if sums else []
        return {
            batch.name: [
                [next(subtotals) for _ in range(len(batch.offer.patients) if wanted.over == Over.CLASS else 1)]
                for wanted, subtotals in zip(sums, found, strict=True)
            ]
            for batch in batches
        }

    def store_once(self, sums: Sequence[AnySum[Any]]) -> None:
        """Each new batch's subtotals. A site is asked only once for them."""
        plan, store = self.plan, self.plan.store
        missing = [
            batch
            for batch in plan.stage.batches
            if not any(store.has(kind, str(batch.name)) for kind in (BatchStatistics, BatchSums))
        ]
        found = self.of_each_batch(sums, missing)
        with plan.saving():
            for name, of_sums in found.items():
                by_kind = {wanted.kind: subtotals for wanted, subtotals in zip(sums, of_sums, strict=True)}
                for statistics in by_kind.pop(CohortStatistics.kind, ()):
                    store.put(statistics, str(name))
                if by_kind:
                    store.put(BatchSums(subtotals=by_kind), str(name))

    def statistics(self) -> dict[BatchName, BatchStatistics]:
        """Those of every batch so far, unless a new one's are of other features."""
        plan, store = self.plan, self.plan.store
        with plan.saving():
            found = {
                b.name: statistics for b in plan.batches if (statistics := store.get(BatchStatistics, str(b.name)))
            }
        new = [batch.name for batch in plan.stage.batches if batch.name in found and not plan.stage.relearns]
        if far := outliers(found, [name for name in new if not store.has(Vouched, str(name))]):
            raise SitesLostError(
                {n.site: Loss(Cause.UNUSABLE, f"sent statistics that {why}") for n, why in far.items()}
            )
        return found
