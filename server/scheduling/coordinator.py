"""The coordinator's cycle: plan a stage, run it, and deal with the sites that it loses."""

import logging
import time
from collections.abc import Callable, Mapping

from fedslide.common.methods.protocol import Methods
from fedslide.common.storage.store import Store
from fedslide.server.exchange.messenger import CancelledError, Cause, Loss, Messenger, SitesLostError
from fedslide.server.history import undoing
from fedslide.server.history.records import Hold, Stage, Waiting, open_stage, report
from fedslide.server.history.tensors import Checkpoint, Journalled
from fedslide.server.scheduling.availability import SiteAvailability
from fedslide.server.scheduling.planning import Planner
from fedslide.server.stages.noised.publish import run_noised_stage
from fedslide.server.stages.noised.totals import journal_key
from fedslide.server.stages.plan import StagePlan
from fedslide.server.stages.publish import run_stage

log = logging.getLogger(__name__)
POLL_SECONDS = 2
MOST_STRANDED_BYTES = 1 << 30
# About half of a noised stage's. A batch whose site is lost before that has taught too little, and comes again.
SUMS_TO_BE_LEARNED = 20


class Coordinator:
    def __init__(self, store: Store, messenger: Messenger, methods: Methods, on_round: Callable[[int], None]) -> None:
        self.store, self.messenger, self.methods, self.on_round = store, messenger, methods, on_round
        self.availability = SiteAvailability(store, messenger)
        self.planner = Planner(store, messenger, self.availability, methods)
        self._called_off: set[tuple[str, int]] = set()

    def settle(self) -> None:
        """Run stages until no batch waits. A site's own failure is an error."""
        while stage := open_stage(self.store) or self.planner.plan():
            self._attempt(stage)
        if failed := self.planner.failures | self.availability.benched():
            raise SitesLostError({site: Loss(Cause.FAILED, reason) for site, reason in failed.items()})

    def serve(self) -> None:
        """Run stages as batches come. Between two, it may end so that it and the SuperLink start afresh."""
        while self.messenger.stranded_bytes < MOST_STRANDED_BYTES or open_stage(self.store):
            stage = open_stage(self.store) or self.planner.plan()
            if stage:
                self._attempt(stage)
            if open_stage(self.store) == stage:  # Nothing to do, or no quorum.
                time.sleep(POLL_SECONDS)
        log.info("Starting afresh, to free the messages that sites never answered.")

    def _attempt(self, stage: Stage) -> None:
        what = ", ".join(f"{batch.offer.task} from {batch.site}" for batch in stage.batches)
        log.info("Stage %d%s: %s.", stage.number, ", after a withdrawal" * stage.relearns, what or "no batches")
        plan = StagePlan(stage, self.store, self.methods)
        try:
            try:
                worse = (run_stage if stage.epsilons is None else run_noised_stage)(plan, self.messenger, self.on_round)
            except SitesLostError as error:
                log.warning("In stage %d, %s.", stage.number, error)
                with plan.saving():
                    self._go_on_without(plan, error.losses)
                return
            if worse:
                reason = f"its stage's candidate was held back, because {'; '.join(worse)}"
                log.warning("Stage %d makes no release: %s.", stage.number, "; ".join(worse))
                with plan.saving():
                    undoing.hold(self.store, stage.batches, reason)
                    undoing.cancel(self.store, stage)
            else:
                log.info("Release %d is ready.", stage.number)
        except CancelledError:
            log.info("Stage %d has been called off.", stage.number)

    def _go_on_without(self, plan: StagePlan, losses: Mapping[str, Loss]) -> None:
        """From the last finished round. After a bad reply the stage starts over, since earlier ones may be bad too.

        A stage under noise never starts over, which would be charged.
        """
        stage, causes = plan.stage, {loss.cause for loss in losses.values()}
        is_paid_for = stage.epsilons is not None and self.store.has(Journalled, journal_key(plan, 0))
        for site, loss in losses.items():
            if loss.cause == Cause.UNUSABLE:
                self.store.put(Hold(site=site, batch=None, reason=f"it {loss.reason}"), site)
            elif loss.cause == Cause.CHANGED:
                if (site, stage.number) in self._called_off:  # Or one site could call the stage off for ever.
                    self.availability.bench(site, "has called one stage off twice")
                self._called_off.add((site, stage.number))
        if causes & {Cause.UNUSABLE, Cause.CHANGED} and not is_paid_for:
            undoing.cancel(self.store, stage)
            return
        sites = tuple(site for site in stage.sites if site not in losses)
        kept = tuple(batch for batch in stage.batches if stage.relearns or is_paid_for or batch.site in sites)
        holders = {batch.site for batch in plan.batches} | {name.site for name in stage.dropped}
        if (kept or stage.relearns) and not self.availability.has_quorum(sites, holders):
            others = set(self.messenger.connected()) - set(losses) - self.availability.set_aside()
            # A revoked site will not return.
            if not self.availability.has_quorum(others, holders) and losses.keys() <= self.messenger.roster().keys():
                reason = "the stage has no quorum without it. It goes on when the site is back, or revoked"
                waiting = (
                    Waiting(site=s, task="", reason=f"it {loss.reason}, and {reason}") for s, loss in losses.items()
                )
                report(self.store, waiting=tuple(waiting))
                return
            if not is_paid_for:  # Without noise, sites cannot join a stage that has begun.
                undoing.cancel(self.store, stage)
                return
            sites = tuple(sorted(others.intersection(stage.epsilons or ())))
        for site, loss in losses.items():
            if loss.cause == Cause.FAILED:
                self.availability.bench(site, loss.reason)
            self.availability.give_up(site)
        if not (kept or stage.relearns) or (stage.epsilons is not None and not sites):
            undoing.cancel(self.store, stage)
            return
        reached = []
        if is_paid_for and not stage.relearns and not self.store.has(Journalled, journal_key(plan, SUMS_TO_BE_LEARNED)):
            reached = [batch.name for batch in kept if batch.site not in sites and batch.name not in stage.dropped]
            if all(batch.site not in sites for batch in kept):  # Its totals are kept for when they are back.
                undoing.cancel(self.store, stage)
                return
        if checkpoint := self.store.get(Checkpoint, stage.number):
            self.store.put(checkpoint.replace(classes=checkpoint.classes or plan.classes), stage.number)
            reached = [batch.name for batch in plan.batches if batch.site in losses]
        tasks = {batch.offer.task for batch in kept}
        stage = stage.replace(classes=tuple(name for name in stage.classes if name.task in tasks))
        self.store.put(stage.replace(sites=sites, batches=kept, dropped=(*stage.dropped, *reached)), stage.number)
