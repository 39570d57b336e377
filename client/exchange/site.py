"""A site's answer to each request. Every answer is safe to give again."""

from pathlib import Path
from typing import TypeVar

import torch
from flwr.app import Message

from fedslide.client.batches.records import Seal
from fedslide.client.batches.registry import BatchRegistry
from fedslide.client.cohorts.cache import Cache
from fedslide.client.cohorts.loader import BagLoader
from fedslide.client.exchange.screening import check_request
from fedslide.client.exchange.sums import Summing
from fedslide.client.privacy.gate import Gate, Outgoing
from fedslide.client.training.local import Trainer
from fedslide.client.training.replay_buffer import ReplayBuffer
from fedslide.client.training.rewinding import Rewinder
from fedslide.common.exchange import messages
from fedslide.common.methods.protocol import Methods
from fedslide.common.model import Model
from fedslide.common.release.scorer import Scorer
from fedslide.common.storage.store import Store

R = TypeVar("R", bound=messages.Request)


class TakenBackError(Exception):
    """The operator has taken back a batch since the stage began. The coordinator must hear of that first."""


class Site:
    def __init__(
        self, store: Store, methods: Methods, cache: Cache, device: torch.device, secret: str, folder: Path = Path()
    ) -> None:
        """Bags' paths may be relative to `folder`. The noise that protects patients is drawn from `secret`."""
        self._secret = secret
        self._loader = BagLoader(cache, folder)
        self.store, self.methods, self.cache, self.device = store, methods, cache, device
        self.registry = BatchRegistry(store)
        self.gate = Gate(store)
        self.name = self.registry.profile.name
        self._replay = ReplayBuffer(store, self.name, self._loader)
        self._rewinder = Rewinder(self.registry, self._replay)
        self.trainer = Trainer(self.registry, self._replay, methods, cache, device)

    def admit(self, message: Message, kind: type[R]) -> R:
        """The request, if it is fit to be worked on."""
        if (
            kind not in (messages.Poll, messages.Release)
            and len(self.registry.taken_back()) > self.registry.progress().told_taken_back
        ):
            raise TakenBackError
        try:
            request = messages.unpack(message, kind)
            check_request(request, self.registry.catalogue().spec or self.registry.spec(), self.methods)
        except ValueError as error:
            raise messages.UnusableError(f"The coordinator's {kind.__name__} is unusable: {error}.") from None
        return request

    def announce(self, poll: messages.Poll) -> Outgoing:
        if poll.newest is not None and self.store.last(Model) > poll.newest:
            with self.store.transaction():
                self._rewinder.rewind(range(1, poll.newest + 1))
                self._rewinder.keep_models(range(1, poll.newest + 1), digest="")
        self.registry.form_batches(poll.catalogue)
        self.registry.hear_notices(poll.notices)
        taken_back, batches = self.registry.taken_back(), self.registry.open_batches()
        self.registry.note(stage=0, batches=(), told_taken_back=len(taken_back))  # Polls come only between stages.
        announcement = messages.Announcement(
            release=self.registry.progress().digest,
            offers=tuple(batch.offer() for batch in batches),
            taken_back=taken_back,
            unknown_tasks=self.registry.unknown_tasks(),
        )
        return Outgoing(announcement, [cell for batch in batches for cell in batch.cells()])

    def prepare(self, plan: messages.TrainingPlan) -> Outgoing:
        with self.store.transaction():
            self._rewinder.rewind(plan.lineage)
            self.store.put(plan)
            self.registry.note(stage=plan.stage, round=0, batches=plan.batches)
        self.trainer.forget()
        return Outgoing(messages.Done())

    def collect(self, request: messages.Collect) -> Outgoing:
        # Only a withdrawal or a rollback makes the coordinator ask about a sealed batch.
        asked = {name.number for name in request.batches if name.site == self.name}
        self._rewinder.reopen([seal for seal in self.store.all(Seal) if seal.batch in asked])
        summing = Summing(request, self.store, self._loader, self.trainer, self.device, self._secret)
        found = [list(summing.subtotals(wanted)) for wanted in request.sums]
        reply = messages.Subtotals(of_sums=tuple(tuple(subtotal for subtotal, _ in own) for own in found))
        return Outgoing(reply, [cell for own in found for _, cells in own for cell in cells], request.sums)

    def accept(self, release: messages.Release) -> Outgoing:
        """Keep the release, and seal the batches that it holds."""
        model = release.model
        self._rewinder.rewind(release.lineage, self._batches_in(model))
        batches = [batch for batch in self.registry.open_batches() if batch.number in self._batches_in(model)]
        method, buffers, kept = self.methods[model.method], [], None
        if batches and model.network:
            network = model.network.build().to(self.device)
            settings, seed, scorer = release.settings, release.seed, Scorer(model, self.device)
            kept = method.keep(self._replay.lesson(batches, network, model.classes, settings, seed))
            buffers = self._replay.restocked(method.buffer, batches, scorer, settings.buffer_regions, seed)
        with self.store.transaction():
            if kept:
                self.store.put(kept)
            self._replay.put(buffers)
            for batch in batches:
                self.store.put(Seal(batch=batch.number, release=model.release), batch.number)
            self.store.put(model, model.release)
            self._rewinder.keep_models(release.lineage, release.digest)
        self.trainer.forget()
        return Outgoing(messages.Done())

    def _batches_in(self, model: Model) -> list[int]:
        return [name.number for name in model.batches if name.site == self.name]
