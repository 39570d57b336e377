"""The coordinator's cycle: hear what the sites offer, run a stage, and deliver its release."""

from collections.abc import Callable

from fedslide.common import messages
from fedslide.common.methods.protocol import Methods
from fedslide.common.model import Model
from fedslide.common.store import Store
from fedslide.common.tasks.task import Task
from fedslide.server.link import Link
from fedslide.server.stage import StageRun
from fedslide.server.state import Contribution, Federation, ReleaseNote, Stage


class Coordinator:
    def __init__(self, store: Store, link: Link, methods: Methods, on_round: Callable[[int], None]) -> None:
        self.store, self.link, self.methods, self.on_round = store, link, methods, on_round

    def work(self) -> bool:
        """Do what there is to do now, and say whether a release came of it."""
        stage = self.store.get(Stage, self.store.last(ReleaseNote) + 1) or self._begin_stage()
        if stage:
            StageRun(stage, self.store, self.link, self.methods, self.on_round).run()
        return stage is not None

    def _begin_stage(self) -> Stage | None:
        poll = messages.Poll(tasks=tuple(self.store.all(Task)))
        heard = self.link.ask_all(self.link.connected(), poll, messages.Announcement)
        note = self.store.get(ReleaseNote, self.store.last(ReleaseNote))
        federation = self.store.require(Federation)
        if note and (behind := [site for site, announcement in heard.items() if announcement.release < note.number]):
            model = self.store.require(Model, note.number)
            release = messages.Release(model=model, settings=federation.settings, seed=federation.seed)
            self.link.ask_all(behind, release, messages.Done)

        held = {batch.name for batch in note.batches} if note else set()
        offered = [Contribution(site=site, offer=offer) for site, reply in heard.items() for offer in reply.offers]
        batches = tuple(batch for batch in offered if batch.name not in held)
        if not batches:
            return None
        sites = {batch.site for batch in batches} | {name.site for name in held if name.site in heard}
        stage = Stage(number=self.store.last(ReleaseNote) + 1, batches=batches, sites=tuple(sorted(sites)))
        with self.store.transaction():
            self.store.put(federation.replace(spec=federation.spec or batches[0].offer.spec))
            self.store.put(stage, stage.number)
        return stage
