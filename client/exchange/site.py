"""A site's answer to each request. Every answer is safe to give again."""

from collections.abc import Iterable
from pathlib import Path
from typing import TypeVar

import torch
from flwr.app import Message

from fedslide.client.batches.records import Lost, PrivateRelease, Seal, Trouble
from fedslide.client.batches.registry import BatchRegistry
from fedslide.client.batches.restoring import Restorer
from fedslide.client.cohorts.cache import Cache
from fedslide.client.cohorts.loader import BagLoader
from fedslide.client.exchange.screening import check_request
from fedslide.client.exchange.sums import Summing
from fedslide.client.privacy.gate import Gate, NeedsNoiseError, Outgoing, ToNoise
from fedslide.client.privacy.noising import Parts, forget_replies
from fedslide.client.training.local import Trainer
from fedslide.client.training.replay_buffer import ReplayBuffer
from fedslide.client.training.rewinding import Rewinder
from fedslide.common.exchange import messages
from fedslide.common.methods.protocol import Methods
from fedslide.common.model import Model
from fedslide.common.release.scorer import Scorer
from fedslide.common.storage.store import Store
from fedslide.common.sums.batches import BatchName

R = TypeVar("R", bound=messages.Request)


class TakenBackError(Exception):
    """The operator has taken back a batch since the stage began. The coordinator must hear of that first."""


class Site:
    def __init__(
        self,
        store: Store,
        methods: Methods,
        cache: Cache,
        device: torch.device,
        identity: bytes,
        folder: Path = Path(),
        seed: int | None = None,
    ) -> None:
        """`identity` is its private key. Bags' paths may be relative to `folder`. Only a simulation seeds noise."""
        self._loader = BagLoader(cache, folder)
        self.store, self.methods, self.cache, self.device = store, methods, cache, device
        self.registry = BatchRegistry(store)
        self.gate = Gate(store, identity, seed)
        self.name = self.registry.profile.name
        self._replay = ReplayBuffer(store, self.name, self._loader)
        self._rewinder = Rewinder(self.registry, self._replay)
        budgets = self.gate.noiser.budgets
        self._restorer = Restorer(self.registry, lambda: budgets.counter, budgets.account)
        self.trainer = Trainer(self.registry, self._replay, methods, cache, device)

    def admit(self, message: Message, kind: type[R]) -> R:
        """The request, if it is fit to be worked on."""
        try:
            request = messages.unpack(message, kind)
            check_request(request, self.registry.catalogue().spec or self.registry.spec(), self.methods)
        except ValueError as error:
            raise messages.UnusableError(f"The coordinator's {kind.__name__} is unusable: {error}.") from None
        if isinstance(request, messages.TrainingPlan) or (isinstance(request, messages.Collect) and not request.noise):
            if self.gate.is_private:
                raise NeedsNoiseError
            # Without noise a batch that is to be learned again must be here.
            named = request.batches if isinstance(request, messages.TrainingPlan) else self._own(request.batches)
            self.registry.start_over(number for number in named if self.store.has(Lost, number))
            # Under noise the stage goes on, and those patients add nothing more.
            if len(self.registry.taken_back()) > self.registry.progress().told_taken_back:
                raise TakenBackError
        return request

    def announce(self, poll: messages.Poll) -> Outgoing:
        if poll.newest is not None and self.store.last(Model) > poll.newest:
            with self.store.transaction():
                self._rewinder.rewind(range(1, poll.newest + 1))
                self._rewinder.keep_models(range(1, poll.newest + 1), digest="")
        self.registry.hear(poll.catalogue)
        self._restorer.reconcile(poll.known)
        self.registry.start_over(poll.start_over)
        self.registry.form_batches(poll.catalogue)
        self._restorer.remember()
        epsilon = self.registry.profile.epsilon
        self.registry.hear_notices(poll.notices)
        taken_back, batches = self.registry.taken_back(), self.registry.open_batches()
        self.registry.note(stage=0, batches=(), told_taken_back=len(taken_back))  # Polls come only between stages.
        announcement = messages.Announcement(
            release=self.registry.progress().digest,
            offers=(offers := tuple(batch.offer(epsilon is not None) for batch in batches)),
            taken_back=taken_back,
            unknown_tasks=self.registry.unknown_tasks(),
            epsilon=epsilon,
        )
        counted = (batch for batch, offer in zip(batches, offers, strict=True) if offer.patients)
        return Outgoing(announcement, [cell for batch in counted for cell in batch.cells()])

    def give_key(self, _: messages.KeyQuery) -> Outgoing:
        return Outgoing(messages.Key(signed=self.gate.noiser.key.signed))

    def prepare(self, plan: messages.TrainingPlan) -> Outgoing:
        with self.store.transaction():
            self._rewinder.rewind(plan.lineage)
            self.store.put(plan)
            self.registry.note(stage=plan.stage, round=0, batches=plan.batches)
        self.trainer.forget()
        return Outgoing(messages.Done())

    def collect(self, request: messages.Collect) -> Outgoing | ToNoise:
        if request.noise:
            return ToNoise(request, lambda: self._parts(request))
        # Only a withdrawal or a rollback makes the coordinator ask about a sealed batch.
        asked = self._own(request.batches)
        self._rewinder.reopen([seal for seal in self.store.all(Seal) if seal.batch in asked])
        summing = Summing(request, self.store, self._loader, self.trainer, self.device)
        found = [list(summing.subtotals(wanted)) for wanted in request.sums]
        reply = messages.Subtotals(of_sums=tuple(tuple(subtotal for subtotal, _ in own) for own in found))
        return Outgoing(reply, [cell for own in found for _, cells in own for cell in cells], request.sums)

    def _parts(self, request: messages.Collect) -> Parts:
        spec = self.registry.catalogue().spec or self.registry.spec()
        summing = Summing(request, self.store, self._loader, self.trainer, self.device)
        parts = summing.parts(spec.width if spec else 1)
        if summing.unreadable:
            count, first = len(summing.unreadable), next(iter(summing.unreadable.values()))
            self.store.put(Trouble(text=f"{count} bags cannot be read, and add nothing to sums. {first}"), "bags")
        assert request.noise
        own = self._own(request.batches)
        self.registry.note(stage=request.noise.stage, round=request.noise.round, batches=tuple(sorted(own)))
        return parts

    def accept(self, release: messages.Release) -> Outgoing:
        """Keep the release, and seal the batches that it holds."""
        model = release.model
        self._rewinder.rewind(release.lineage, self._own(model.batches))
        batches = [batch for batch in self.registry.open_batches() if batch.number in self._own(model.batches)]
        method, buffers, kept = self.methods[model.method], [], None
        buffered = not (model.privacy or self.gate.is_private)
        if batches and model.network and buffered:
            network = model.network.build().to(self.device)
            settings, seed, scorer = release.settings, release.seed, Scorer(model, self.device)
            kept = method.keep(self._replay.lesson(batches, network, model.classes, settings, seed))
            buffers = self._replay.restocked(method.buffer, batches, scorer, settings.buffer_regions, seed)
        with self.store.transaction():
            if kept:
                self.store.put(kept)
            self._replay.put(buffers)
            for batch in batches:
                self.store.put(Seal(batch=batch.number, release=model.release, buffered=buffered), batch.number)
            self.store.put(model, model.release)
            self.store.delete(PrivateRelease, model.release)
            if model.privacy and model.privacy.complete:
                self.store.put(PrivateRelease(), model.release)
            self._rewinder.keep_models(release.lineage, release.digest)
            forget_replies(self.store)
        self.trainer.forget()
        return Outgoing(messages.Done())

    def _own(self, batches: Iterable[BatchName]) -> list[int]:
        return [name.number for name in batches if name.site == self.name]
