"""Between stages: hear what the sites offer, bring them up to date, and commit the next stage."""

import time
from collections import defaultdict
from collections.abc import Mapping, Sequence

from fedslide.common.encoders.feature_spec import FeatureSpec
from fedslide.common.exchange import messages
from fedslide.common.methods.protocol import UNBOUNDED, Methods
from fedslide.common.model import Model
from fedslide.common.runtime import limits
from fedslide.common.storage.store import Store
from fedslide.common.sums.batches import BatchName
from fedslide.common.tasks.task import Task
from fedslide.server.exchange.messenger import Cause, Heard, Messenger
from fedslide.server.history import lineage, undoing
from fedslide.server.history.records import (
    Contribution,
    Federation,
    Hold,
    Member,
    ReleaseNote,
    Stage,
    Waiting,
    Withdrawn,
    catalogue,
    report,
)
from fedslide.server.scheduling import privacy
from fedslide.server.scheduling.availability import SiteAvailability

ANSWER_SECONDS = 20
DELIVERY_SECONDS = 3600
REDELIVERY_SECONDS = 10


class Planner:
    def __init__(self, store: Store, messenger: Messenger, availability: SiteAvailability, methods: Methods) -> None:
        self.store, self.messenger, self.availability, self._methods = store, messenger, availability, methods
        self.failures: dict[str, str] = {}
        """Why sites failed at the last poll."""
        self._first_offered: float | None = None
        self._digests: dict[int, str] = {}
        self._not_before: dict[str, float] = {}

    def plan(self) -> Stage | None:
        """A withdrawal has a stage to itself, before any new batch."""
        newest = self.store.last(ReleaseNote)
        heard = self._poll(newest)
        if names := privacy.to_start_over(self.store, heard):
            gone = names & lineage.withdrawn(self.store)
            with self.store.transaction():
                undoing.withdraw(self.store, gone, rebuild=True)
                undoing.withdraw(self.store, names - gone, rebuild=True, start_over=True)
            heard = self._poll(newest)
        awaited = self.availability.still_awaited(heard)
        with self.store.transaction():
            if self.store.last(ReleaseNote) != newest:  # A rollback came meanwhile, and the sites must have it first.
                return None
            revoked = {member.name for member in self.store.all(Member) if member.revoked}
            heard = {site: reply for site, reply in heard.items() if site not in revoked}
            base, again = lineage.starting_point(self.store)
            earlier = base.batches if base else ()
            relearns = (base.number if base else 0) != newest and bool(earlier or again)
            federation, new, waiting = self._sort_offers(heard, {batch.name for batch in (*earlier, *again)})
            batches = again if relearns else tuple(new)
            with_batches = {batch.site for batch in (*earlier, *batches)}
            sites = sorted(with_batches.intersection(heard) - self.availability.set_aside())
            self._first_offered = (self._first_offered or time.monotonic()) if batches or relearns else None
            stage, delay = None, self._delay(awaited, sites, with_batches)
            epsilons = privacy.epsilons_of(base, batches, {site: heard[site].epsilon for site in sites})
            if epsilons is not None and not self._methods[federation.method].heads_under_noise():
                delay = f"{federation.method} {UNBOUNDED}. Every site must choose `site policy --epsilon none`"
            if self._first_offered and not delay:
                parent = base.number if base else 0
                stage = Stage(
                    number=newest + 1,
                    batches=batches,
                    sites=tuple(sites),
                    base=None if parent == newest else parent,
                    relearns=relearns,
                    epsilons=epsilons,
                    classes=() if epsilons is None else privacy.classes_of(self.store, batches),
                )
                self.store.put(federation)
                self.store.put(stage, stage.number)
                report(self.store, rounds=None, warning="")
                self._first_offered = None
            elif relearns:
                waiting.append(Waiting(site="", task="", reason=f"the release after the withdrawal: {delay}"))
            else:
                delay += privacy.advice(epsilons, federation) if epsilons and UNBOUNDED not in delay else ""
                waiting += [Waiting(site=batch.site, task=batch.offer.task, reason=delay) for batch in batches]
        failed = self.failures | self.availability.benched()
        waiting += [
            Waiting(site=site, task="", reason=f"it {why}; it is tried again soon") for site, why in failed.items()
        ]
        report(self.store, connected=tuple(self.messenger.connected()), waiting=tuple(waiting), round=0)
        return stage

    def _delay(self, awaited: Sequence[str], sites: Sequence[str], with_batches: set[str]) -> str:
        timing = self.messenger.timing
        if self._first_offered and time.monotonic() - self._first_offered < timing.gather_seconds:
            return f"a stage begins within {timing.gather_seconds:g} s, with any other batches that come by then"
        if awaited:
            return f"a stage waits up to {timing.patience_seconds:g} s for {', '.join(awaited)} to come back"
        if not self.availability.has_quorum(sites, with_batches):
            return f"a stage needs a quorum of {timing.quorum:.0%} of the sites with batches"
        return ""

    def _poll(self, newest: int) -> dict[str, messages.Announcement]:
        """The announcements of the sites that are fit to take part. Any that lack the newest release are sent it."""
        polled, lost = self._canvass(newest), {}
        started, due = time.monotonic(), self._digest_to_hold(newest)
        if behind := [
            site
            for site, reply in polled.replies.items()
            if due not in (None, reply.release) and self._not_before.get(site, 0) <= started
        ]:
            lost = self.messenger.canvass(
                dict.fromkeys(behind, self._release(newest)), messages.Done, DELIVERY_SECONDS
            ).lost
            # A site that cannot take a release must not keep the others waiting on it.
            pause = 10 * DELIVERY_SECONDS if time.monotonic() - started > DELIVERY_SECONDS else REDELIVERY_SECONDS
            self._not_before |= dict.fromkeys(lost, time.monotonic() + pause)
            polled = self._canvass(newest)  # After a rollback they have reopened batches.
        lost, benched = polled.lost | lost, self.availability.benched()
        self.failures = {site: loss.reason for site, loss in lost.items() if loss.cause != Cause.AWAY}
        due = self._digest_to_hold(newest)
        return {
            site: reply
            for site, reply in polled.replies.items()
            if site not in {*lost, *benched} and due in (None, reply.release)
        }

    def _canvass(self, newest: int) -> Heard[messages.Announcement]:
        offered = catalogue(self.store)
        known: dict[str, dict[int, str]] = defaultdict(dict)
        for batch in (batch for stage in self.store.all(Stage) for batch in stage.batches):
            known[batch.site][batch.offer.number] = batch.offer.identity
        for name in (
            *lineage.withdrawn(self.store),
            *(BatchName(h.site, h.batch) for h in self.store.all(Hold) if h.batch),
        ):
            known[name.site].setdefault(name.number, "")
        again = [record.batch for record in self.store.all(Withdrawn) if record.starts_over]
        requests = {
            site: messages.Poll(
                catalogue=offered,
                newest=newest,
                notices=self._notices(site),
                known=known[site],
                start_over=tuple(name.number for name in again if name.site == site),
            )
            for site in self.messenger.connected()
        }
        polled = self.messenger.canvass(requests, messages.Announcement, ANSWER_SECONDS)
        taken_back = {BatchName(site, number) for site, reply in polled.replies.items() for number in reply.taken_back}
        if taken_back := taken_back - lineage.withdrawn(self.store):
            undoing.withdraw(self.store, taken_back)
        return polled

    def _digest_to_hold(self, newest: int) -> str | None:
        """None if there is no release to give out. One that holds a withdrawn batch is not."""
        if not newest or lineage.erased_in(self.store, self.store.require(ReleaseNote, newest)):
            return None
        if newest not in self._digests:
            self._digests[newest] = self.store.digest(Model, newest)
        return self._digests[newest]

    def _release(self, number: int) -> messages.Release:
        federation = self.store.require(Federation)
        return messages.Release(
            model=self.store.require(Model, number),
            digest=self._digests[number],
            lineage=tuple(note.number for note in lineage.ancestry(self.store, number)),
            settings=federation.settings,
            seed=federation.seed,
        )

    def _notices(self, site: str) -> tuple[str, ...]:
        holds = (hold for hold in self.store.all(Hold) if hold.site == site)
        notices = [f"{hold.name} is held until the consortium lead retries it: {hold.reason}." for hold in holds]
        notices += [
            f"Batch {name.number} was withdrawn from the federation."
            for name in sorted(lineage.withdrawn(self.store))
            if name.site == site
        ]
        if reason := self.availability.benched().get(site):
            notices.append(f"This site is left out for a few minutes: it {reason}.")
        return tuple(notice[:1000] for notice in notices[: limits.OFFERS])

    def _sort_offers(
        self, heard: Mapping[str, messages.Announcement], released: set[BatchName]
    ) -> tuple[Federation, list[Contribution], list[Waiting]]:
        """The batches that can be taken and those that cannot. The first that can fixes the feature spec."""
        federation, tasks = self.store.require(Federation), {task.name: task for task in self.store.all(Task)}
        barred = {*map(str, released | lineage.withdrawn(self.store)), *(hold.name for hold in self.store.all(Hold))}
        offered = {
            (site, o.number): Contribution(site=site, offer=o) for site, reply in heard.items() for o in reply.offers
        }
        unknown = "this task has not been added: run `fedslide coordinator add-task`"
        taken, waiting = (
            [],
            [
                Waiting(site=site, task=task, reason=unknown)
                for site, reply in heard.items()
                for task in reply.unknown_tasks
            ],
        )
        # Bags with patches come first, so that the network gets its patch branch.
        for batch in sorted(offered.values(), key=lambda batch: not batch.offer.spec.patches):
            offer, expected = batch.offer, federation.spec or federation.origin
            if str(batch.name) in barred or batch.site in barred:
                continue
            if offer.task not in tasks or not offer.patients.keys() <= tasks[offer.task].classes.keys():
                waiting.append(Waiting(site=batch.site, task=offer.task, reason="its task or a class is unknown here"))
            elif expected and (fault := offer.spec.mismatch(expected)):
                waiting.append(Waiting(site=batch.site, task=offer.task, reason=f"its features have {fault}"))
            else:
                federation = federation.replace(spec=_completed(federation.spec, offer.spec))
                taken.append(batch)
        return federation, sorted(taken, key=lambda batch: batch.name), waiting


def _completed(spec: FeatureSpec | None, offered: FeatureSpec) -> FeatureSpec:
    """Later batches are held to all that any earlier one has stated. Only the first decides on patches."""
    return spec.completed_by(offered).replace(patches=spec.patches) if spec else offered
