"""The coordinator's cycle: hear what the sites offer, run a stage, and deliver its release."""

import logging
import time
from collections.abc import Callable, Mapping, Sequence

from fedslide.common import messages
from fedslide.common.methods.protocol import Methods
from fedslide.common.model import Model
from fedslide.common.store import Store
from fedslide.common.tasks.task import Task
from fedslide.server.link import NO_ANSWER, Link, SitesLostError
from fedslide.server.rounds import Checkpoint
from fedslide.server.stage import StageRun
from fedslide.server.state import (
    Contribution,
    Federation,
    ReleaseNote,
    Stage,
    Timing,
    Waiting,
    catalogue,
    open_stage,
    report,
)
from fedslide.server.syllabus import Syllabus

log = logging.getLogger(__name__)
POLL_SECONDS = 2
ANSWER_SECONDS = 20
DELIVERY_SECONDS = 3600
BENCH_SECONDS = 300


class Coordinator:
    def __init__(self, store: Store, link: Link, methods: Methods, on_round: Callable[[int], None]) -> None:
        self.store, self.link, self.methods, self.on_round = store, link, methods, on_round
        self._benched: dict[str, tuple[float, str]] = {}
        self._first_offered: float | None = None

    def settle(self) -> None:
        """Run stages until no batch waits. Any site's failure is an error."""
        while stage := open_stage(self.store) or self._plan_stage(gather_seconds=0):
            self._run(stage)
        if self._benched:
            raise SitesLostError({site: reason for site, (_, reason) in self._benched.items()})

    def serve(self) -> None:
        """Run stages as batches come, for ever. A stage that loses a site starts over without it."""
        timing = self.store.get(Timing) or Timing()
        while True:
            if stage := open_stage(self.store) or self._plan_stage(timing.gather_seconds):
                try:
                    self._run(stage)
                except SitesLostError as error:
                    log.warning("Stage %d starts over, because %s.", stage.number, error)
                    self._bench(error.reasons)
                    with self.store.transaction():
                        self.store.delete(Stage, stage.number)
                        self.store.delete(Checkpoint, stage.number)
            else:
                time.sleep(POLL_SECONDS)

    def _run(self, stage: Stage) -> None:
        log.info("Stage %d: %s.", stage.number, ", ".join(f"{b.offer.task} from {b.site}" for b in stage.batches))
        StageRun(Syllabus(stage, self.store, self.methods), self.link, self.on_round).run()
        log.info("Release %d is ready.", stage.number)

    def _bench(self, reasons: Mapping[str, str]) -> None:
        """Keep a site that failed out of the next stages, so that it cannot hold the others up again and again."""
        connected = self.link.connected()
        self._benched |= {
            site: (time.monotonic() + BENCH_SECONDS, why) for site, why in reasons.items() if site in connected
        }

    def _plan_stage(self, gather_seconds: float) -> Stage | None:
        self._benched = {site: entry for site, entry in self._benched.items() if entry[0] > time.monotonic()}
        note = self.store.get(ReleaseNote, self.store.last(ReleaseNote))
        heard = self._poll(note.number if note else 0)
        held = {batch.name for batch in note.batches} if note else set()
        offered = [Contribution(site=site, offer=offer) for site, reply in heard.items() for offer in reply.offers]
        federation, batches, waiting = self._sort_offers([batch for batch in offered if batch.name not in held])
        unknown = "this task has not been added: run `fedslide coordinator add-task`"
        waiting += [
            Waiting(site=site, task=task, reason=unknown) for site, r in heard.items() for task in r.unknown_tasks
        ]
        waiting += [
            Waiting(site=site, task="", reason=f"it {why}; it is tried again soon")
            for site, (_, why) in self._benched.items()
        ]

        self._first_offered = (self._first_offered or time.monotonic()) if batches else None
        stage = None
        if self._first_offered and time.monotonic() - self._first_offered >= gather_seconds:
            sites = {batch.site for batch in batches} | {name.site for name in held if name.site in heard}
            stage = Stage(number=self.store.last(ReleaseNote) + 1, batches=tuple(batches), sites=tuple(sorted(sites)))
            with self.store.transaction():
                self.store.put(federation)
                self.store.put(stage, stage.number)
            self._first_offered = None
        else:
            gathering = f"a stage begins within {gather_seconds:g} s, with any other batches that come by then"
            waiting += [Waiting(site=batch.site, task=batch.offer.task, reason=gathering) for batch in batches]
        report(self.store, connected=tuple(self.link.connected()), waiting=tuple(waiting), round=0)
        return stage

    def _poll(self, newest: int) -> dict[str, messages.Announcement]:
        """The announcements of the sites that are fit to take part. Any that lack the newest release are sent it."""
        sites = [site for site in self.link.connected() if site not in self._benched]
        polled = self.link.canvass(
            sites, messages.Poll(catalogue=catalogue(self.store)), messages.Announcement, ANSWER_SECONDS
        )
        lost = polled.lost
        if behind := [site for site, announcement in polled.replies.items() if announcement.release < newest]:
            federation = self.store.require(Federation)
            release = messages.Release(
                model=self.store.require(Model, newest), settings=federation.settings, seed=federation.seed
            )
            lost |= self.link.canvass(behind, release, messages.Done, DELIVERY_SECONDS).lost
        self._bench({site: why for site, why in lost.items() if why != NO_ANSWER})
        return {site: announcement for site, announcement in polled.replies.items() if site not in lost}

    def _sort_offers(self, offered: Sequence[Contribution]) -> tuple[Federation, list[Contribution], list[Waiting]]:
        """The batches that can be taken and those that cannot. The first that can fixes the feature spec."""
        federation, tasks = self.store.require(Federation), {task.name: task for task in self.store.all(Task)}
        taken, waiting = [], []
        # Bags with patches come first, so that the network gets its patch branch.
        for batch in sorted(offered, key=lambda batch: not batch.offer.spec.patches):
            offer, expected = batch.offer, federation.spec or federation.origin
            if offer.task not in tasks or not offer.patients.keys() <= tasks[offer.task].classes.keys():
                waiting.append(Waiting(site=batch.site, task=offer.task, reason="its task or a class is unknown here"))
            elif expected and (fault := offer.spec.mismatch(expected)):
                waiting.append(Waiting(site=batch.site, task=offer.task, reason=f"its features have {fault}"))
            else:
                federation = federation.replace(spec=federation.spec or offer.spec)
                taken.append(batch)
        return federation, sorted(taken, key=lambda batch: batch.name), waiting
