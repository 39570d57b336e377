"""Following the coordinator back: after a withdrawal, a rollback, or its restoring from a copy."""

from collections.abc import Collection, Sequence

from fedslide.client.batches.records import Seal
from fedslide.client.batches.registry import BatchRegistry
from fedslide.client.training.replay_buffer import ReplayBuffer
from fedslide.common.model import Model


class Rewinder:
    def __init__(self, registry: BatchRegistry, replay: ReplayBuffer) -> None:
        self.store, self.registry, self.replay = registry.store, registry, replay

    def rewind(self, lineage: Collection[int], held: Collection[int] | None = None) -> None:
        """Reopen what was sealed by a release that no longer counts: its buffered gradients are that release's."""
        gone = self.registry.taken_back()
        self.reopen(
            [
                seal
                for seal in self.store.all(Seal)
                if seal.release not in lineage or seal.batch in gone or (held is not None and seal.batch not in held)
            ]
        )

    def reopen(self, seals: Sequence[Seal]) -> None:
        if seals:
            with self.store.transaction():
                self.replay.forget([self.registry.batch(seal.batch) for seal in seals if seal.buffered])
                for seal in seals:
                    self.store.delete(Seal, seal.batch)

    def keep_models(self, lineage: Collection[int], digest: str) -> None:
        """Any other release may hold what has been withdrawn."""
        for number in self.store.keys(Model):
            if isinstance(number, int) and number not in lineage:
                self.store.delete(Model, number)
        self.registry.note(release=self.store.last(Model), digest=digest)
