"""What a site keeps of slides that are being sealed: regions for BuRo, and whatever the method asks for."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cache
from typing import cast

import numpy as np
import torch

from fedslide.client.state import Batch
from fedslide.client.training.buffer import Shelf, restock
from fedslide.common.bags import Bag, in_groups
from fedslide.common.classifier import Classifier
from fedslide.common.inference import embed
from fedslide.common.methods.protocol import Kept, Lesson, Method
from fedslide.common.seeds import derive_seed
from fedslide.common.settings import Settings
from fedslide.common.store import Store
from fedslide.common.tasks.task import ClassName
from fedslide.common.tensor_records import TensorRecord


class Keeper:
    def __init__(self, store: Store, site: str, load: Callable[[str], Bag]) -> None:
        self._store, self._site, self._load = store, site, load

    def kept(self, device: torch.device, newer: TensorRecord | None = None) -> Kept:
        def find(kind: type[TensorRecord]) -> TensorRecord | None:
            record = newer if isinstance(newer, kind) else self._store.get(kind)
            return record.to(device) if record else None

        return cast(Kept, cache(find))

    def asked_for(
        self,
        method: Method,
        batches: Sequence[Batch],
        network: Classifier,
        classes: Sequence[ClassName],
        settings: Settings,
        seed: int,
    ) -> TensorRecord | None:
        slides, device = [slide for batch in batches for slide in batch.training], network.head_weight.device
        rng = np.random.default_rng(derive_seed(seed, self._site, "keep", *(batch.number for batch in batches)))
        labels = [classes.index(slide.class_name) for slide in slides]
        return method.keep(
            Lesson(
                settings,
                rng,
                network,
                labels,
                lambda index: self._load(slides[index].path).to(device),
                self.kept(device),
            )
        )

    def shelves(self, batches: Sequence[Batch], network: Classifier, settings: Settings, seed: int) -> list[Shelf]:
        return restock(self._store.all(Shelf), self._offered(batches, network, seed), settings.buffer_regions)

    def put(self, shelves: Iterable[Shelf]) -> None:
        for shelf in shelves:
            self._store.put(shelf, repr(tuple(shelf.name)))

    def forget(self, batches: Sequence[Batch]) -> None:
        for shelf in self._store.all(Shelf):
            if slides := [slide for batch in batches for slide in batch.training if slide.class_name == shelf.name]:
                self._store.delete(Shelf, repr(tuple(shelf.name)))
                self.put([shelf.without(slides)] if len(slides) < shelf.seen else [])

    def _offered(self, batches: Sequence[Batch], network: Classifier, seed: int) -> Iterator[Shelf]:
        for batch in batches:
            generator = torch.Generator().manual_seed(derive_seed(seed, self._site, "buffer", batch.number))
            slides = iter(batch.training)
            for bags in in_groups(self._load(slide.path) for slide in batch.training):
                for bag, gradient in zip(bags, embed(network, bags), strict=True):
                    yield Shelf.of_slide(next(slides), bag, gradient, network.architecture.patches, generator)
