"""Keeping a site's batches in step with the coordinator's after the site's folder was restored from an older copy."""

from collections.abc import Callable, Mapping

from fedslide.client.batches.records import Batch, Lost, Seal, TakenBack
from fedslide.client.batches.registry import BatchRegistry
from fedslide.client.cohorts.slide import Slide
from fedslide.common.model import Model
from fedslide.common.storage.records import Record
from fedslide.common.storage.store import Store
from fedslide.common.sums.batches import BatchName


class Offered(Record):
    """In the site's counter: a batch, with keyed hashes in place of its slides."""

    batch: Batch
    slides: dict[str, str]
    """Of each slide's patient and label, by that of its bag."""


class Restorer:
    def __init__(
        self, registry: BatchRegistry, counter: Callable[[], Store], hashed: Callable[[str, str], str]
    ) -> None:
        self._registry, self._store, self._counter, self._hashed = registry, registry.store, counter, hashed

    def remember(self) -> None:
        """Before any batch is offered."""
        for number in self._store.keys(Batch):
            assert isinstance(number, int)
            if not self._store.has(Seal, number) or not self._counter().has(Offered, number):
                batch, known = self._store.require(Batch, number), self._counter().get(Offered, number)
                if not known or known.batch.identity != batch.identity:
                    outline = batch.replace(training=(), validation=())
                    self._counter().put(Offered(batch=outline, slides=dict(map(self._hashes, batch.slides))), number)

    def reconcile(self, known: Mapping[int, str]) -> None:
        """A lost batch waits for its slides. One that the counter cannot vouch for is taken back."""
        registry, store = self._registry, self._store
        for number, identity in known.items():
            if store.has(TakenBack, number):
                continue
            if batch := store.get(Batch, number):
                if identity and identity != batch.identity:
                    registry.start_over([number])
                continue
            offered = self._counter().get(Offered, number)
            if offered and identity in ("", offered.batch.identity):
                self._take_up(offered)
            elif spec := registry.catalogue().spec:
                unknown = Batch(number=number, task="", spec=spec, training=(), validation=(), private=True)
                store.put(TakenBack(batch=unknown), number)

    def _take_up(self, offered: Offered) -> None:
        """Once all of its slides have been added again as they were, the batch is whole, and counts only once."""
        registry, store, number = self._registry, self._store, offered.batch.number
        with store.transaction():
            found = {bag: s for s in registry.waiting() if (bag := self._hashes(s)[0]) in offered.slides}
            paths = frozenset(slide.path for slide in found.values())
            if dict(map(self._hashes, found.values())) != offered.slides:
                if store.get(Lost, number) != (
                    lost := Lost(batch=offered.batch, slides=len(offered.slides), held_back=paths)
                ):
                    store.put(lost, number)
                return
            store.delete(Lost, number)
            store.put(registry.filled(offered.batch, list(found.values())), number)
            registry.stop_waiting(paths)
            release = store.get(Model, store.last(Model))
            if release and BatchName(registry.profile.name, number) in release.batches:
                store.put(Seal(batch=number, release=release.release, buffered=False), number)

    def _hashes(self, slide: Slide) -> tuple[str, str]:
        return self._hashed("bag", slide.path), self._hashed(
            "row", f"{self._hashed('id', slide.patient)} {slide.label}"
        )
