"""What a site keeps of slides that are being sealed: regions for BuRo, and whatever the method asks for."""

from collections.abc import Iterable, Iterator, Sequence
from functools import cache
from typing import cast

import numpy as np
import torch

from fedslide.client.batches.records import Batch
from fedslide.client.cohorts.loader import BagLoader
from fedslide.common.methods.class_buffer import ClassBuffer
from fedslide.common.methods.protocol import Buffer, Kept, Lesson
from fedslide.common.networks.classifier import Classifier
from fedslide.common.release.scorer import Scorer
from fedslide.common.runtime.seeds import derive_seed
from fedslide.common.settings import Settings
from fedslide.common.storage.store import Store
from fedslide.common.storage.tensor_records import TensorRecord
from fedslide.common.tasks.task import ClassName

# Half a gigabyte. Only very wide features with patches would pass it.
MOST_NUMBERS = 1 << 28


class ReplayBuffer:
    def __init__(self, store: Store, site: str, loader: BagLoader) -> None:
        self._store, self._site, self.loader = store, site, loader

    def kept(self, device: torch.device, newer: TensorRecord | None = None) -> Kept:
        def find(kind: type[TensorRecord]) -> TensorRecord | None:
            record = newer if isinstance(newer, kind) else self._store.get(kind)
            return record.to(device) if record else None

        return cast(Kept, cache(find))

    def lesson(
        self, batches: Sequence[Batch], network: Classifier, classes: Sequence[ClassName], settings: Settings, seed: int
    ) -> Lesson:
        slides, device = [slide for batch in batches for slide in batch.training], network.head_weight.device
        rng = np.random.default_rng(derive_seed(seed, self._site, "keep", *(batch.number for batch in batches)))
        labels = [classes.index(slide.class_name) for slide in slides]
        return Lesson(
            settings, rng, network, labels, lambda n: self.loader.bag(slides[n]).to(device), self.kept(device)
        )

    def restocked(
        self, buffer: Buffer, batches: Sequence[Batch], scorer: Scorer, capacity: int, seed: int
    ) -> list[ClassBuffer]:
        if network := scorer.model.network:
            capacity = min(capacity, MOST_NUMBERS // network.architecture.numbers_of_a_region)
        return buffer.restock(self._store.all(ClassBuffer), self._offered(batches, scorer, seed), capacity)

    def put(self, buffers: Iterable[ClassBuffer]) -> None:
        for buffer in buffers:
            self._store.put(buffer, repr(tuple(buffer.name)))

    def forget(self, batches: Sequence[Batch]) -> None:
        for buffer in self._store.all(ClassBuffer):
            if slides := [slide for batch in batches for slide in batch.training if slide.class_name == buffer.name]:
                self._store.delete(ClassBuffer, repr(tuple(buffer.name)))
                self.put([buffer.without([slide.patient for slide in slides])] if len(slides) < buffer.seen else [])

    def _offered(self, batches: Sequence[Batch], scorer: Scorer, seed: int) -> Iterator[ClassBuffer]:
        patches = scorer.model.network.architecture.patches if scorer.model.network else 0
        for batch in batches:
            generator = torch.Generator().manual_seed(derive_seed(seed, self._site, "buffer", batch.number))
            gradients = self.loader.answers(scorer, batch.training).embeddings()
            for slide, gradient in zip(batch.training, gradients, strict=True):
                yield ClassBuffer.of_slide(
                    slide.class_name, slide.patient, self.loader.bag(slide), gradient, patches, generator
                )
