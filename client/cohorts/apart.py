"""Slides' values worked out one slide at a time, so that not even rounding carries one patient into another's."""

from collections.abc import Callable, Iterator, Sequence
from functools import cache

import torch
from torch import Tensor

from fedslide.client.cohorts.loader import BagLoader, SlideAnswers
from fedslide.client.cohorts.slide import Slide
from fedslide.common.bags import Bag
from fedslide.common.release.scorer import Scorer
from fedslide.common.runtime.errors import InputError
from fedslide.common.storage.store import Store
from fedslide.common.storage.tensor_records import TensorRecord

NOBODY = Slide(slide_id="", patient="", task="", label="", path="")
"""Its bag is a blank one."""


class Descriptor(TensorRecord):
    """A bag's fixed descriptor. With it, old patients teach again without their bags being read."""

    values: Tensor


class Apart:
    """A bag that cannot be read gives a blank's values, and is noted in `unreadable`."""

    def __init__(self, store: Store, loader: BagLoader, width: int) -> None:
        self._store, self._loader, self._blank = store, loader, Bag(torch.ones(1, width))
        self.unreadable: dict[str, str] = {}

    def bag(self, slide: Slide) -> Bag:
        try:
            return self._blank if slide is NOBODY else self._loader.bag(slide)
        except (InputError, OSError) as error:
            self.unreadable[slide.path] = str(error)
            return self._blank

    def bags(self, slides: Sequence[Slide]) -> Iterator[Bag]:
        return map(self.bag, slides)

    def kept(self, name: str, slides: Sequence[Slide], describe: Callable[[Bag], Tensor]) -> Tensor:
        """Descriptors that never change, and so stay in the site's store."""
        new: dict[str, Tensor] = {}

        def one(slide: Slide) -> Tensor:
            key = f"{name} {slide.path}"
            if slide is not NOBODY and (stored := self._store.get(Descriptor, key)):
                return stored.values
            values = describe(bag := self.bag(slide))
            new.update({} if bag is self._blank else {key: values})
            return values

        found = self._loader.each(name, slides, one, self._is_whole)
        if new:
            with self._store.transaction():
                for key, values in new.items():
                    self._store.put(Descriptor(values=values), key)
        return found

    def rows(self, slides: Sequence[Slide]) -> Tensor:
        return self.kept("mean row", slides, lambda bag: bag.regions.mean(0))

    def descriptors(self, scorer: Scorer, head: int, slides: Sequence[Slide]) -> Tensor:
        key, describe = self._loader.describers(scorer)[head], scorer.heads[head].describe

        @cache
        def blank() -> Tensor:
            return describe([self._blank])[0]

        def one(slide: Slide) -> Tensor:
            try:
                return blank() if slide is NOBODY else describe([self.bag(slide)])[0]
            except (AssertionError, IndexError, RuntimeError, ValueError) as error:
                self.unreadable[slide.path] = f"{slide.path} does not fit the model: {error!r}"
                return blank()

        return self._loader.each(key, slides, one, self._is_whole)

    def answers(self, scorer: Scorer, slides: Sequence[Slide]) -> SlideAnswers:
        return SlideAnswers(
            scorer, lambda head: self.descriptors(scorer, head, slides), lambda: self.bags(slides), len(slides)
        )

    def _is_whole(self, slide: Slide) -> bool:
        return slide.path not in self.unreadable
