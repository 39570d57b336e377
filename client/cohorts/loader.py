"""Slides' bags, and what a model makes of them.

A stage asks for the same embeddings and sketches several times, and a sketch never changes. So they are remembered.
"""

import hashlib
import os
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import NamedTuple
from weakref import WeakKeyDictionary

import torch
from torch import Tensor
from torch.nn.functional import normalize

from fedslide.client.cohorts.bag_files import Choose
from fedslide.client.cohorts.cache import Cache
from fedslide.client.cohorts.slide import Slide
from fedslide.common.bags import Bag
from fedslide.common.model import Network
from fedslide.common.release.familiarity import distances
from fedslide.common.release.scorer import Scorer


def key_of(describer: bytes) -> str:
    return hashlib.sha256(describer).hexdigest()


class _Rows(NamedTuple):
    values: Tensor

    @classmethod
    def of(cls, describe: Callable[[Slide], Tensor], slide: Slide) -> "_Rows":
        return cls(describe(slide))

    @property
    def numbers(self) -> int:
        return self.values.numel()


class BagLoader:
    def __init__(self, cache: Cache, folder: Path = Path()) -> None:
        """Bags' paths may be relative to `folder`."""
        self._cache, self._folder = cache, folder
        self._describers: WeakKeyDictionary[Scorer, list[str]] = WeakKeyDictionary()

    def _located(self, slide: Slide) -> str:
        return os.path.join(self._folder, slide.path)  # noqa: PTH118 (pathlib is slow for a training step)

    def bag(self, slide: Slide) -> Bag:
        return self._cache.bag(self._located(slide))

    def bags(self, slides: Sequence[Slide]) -> Iterator[Bag]:
        return map(self.bag, slides)

    def each(
        self,
        key: Hashable,
        slides: Sequence[Slide],
        describe: Callable[[Slide], Tensor],
        holds: Callable[[Slide], bool],
    ) -> Tensor:
        """A row for each slide, worked out apart from all the others, and remembered if it `holds`."""
        results, folder, rows = self._cache.results, str(self._folder), []
        for slide in slides:
            name = key, folder, slide.path
            rows.append(results.fetch(name, partial(_Rows.of, describe, slide)).values)
            if not (slide.path and holds(slide)):
                results.forget(name)
        return torch.stack(rows)

    def described(self, key: str, slides: Sequence[Slide], describe: Callable[[Iterable[Bag]], Tensor]) -> Tensor:
        """As `each`, and from the same memory. The rows that it lacks are worked out in one call."""
        results, names = self._cache.results, [(key, str(self._folder), slide.path) for slide in slides]
        found = {name: held for name in names if (held := results.get(name, _Rows))}
        if missing := {name: slide for name, slide in zip(names, slides, strict=True) if name not in found}:
            for name, row in zip(missing, describe(map(self.bag, missing.values())), strict=True):
                found[name] = results.fetch(name, partial(_Rows, row.clone()))
        return torch.stack([found[name].values for name in names])

    def length(self, slide: Slide) -> int:
        return self._cache.length(self._located(slide))

    def samples(self, slides: Sequence[Slide], choose: Choose, device: torch.device) -> list[Bag]:
        return self._cache.samples(list(map(self._located, slides)), choose, device)

    def describers(self, scorer: Scorer) -> list[str]:
        if scorer not in self._describers:
            self._describers[scorer] = [key_of(head.describer()) for head in scorer.model.heads]
        return self._describers[scorer]

    def answers(self, scorer: Scorer, slides: Sequence[Slide]) -> "SlideAnswers":
        describers, paths = self.describers(scorer), tuple(map(self._located, slides))

        def descriptors(head: int) -> Tensor:
            describe = scorer.heads[head].describe
            if scorer.heads[head].describes_apart:
                return self.described(describers[head], slides, describe)
            # For the list as a whole, since rounding depends on which bags are stacked together.
            return self._cache.results.fetch(
                (describers[head], paths), lambda: _Rows(describe(self.bags(slides)))
            ).values

        return SlideAnswers(scorer, descriptors, lambda: self.bags(slides), len(slides))


class SlideAnswers:
    """The `Answers` of the sums' interface. Each is worked out only when it is asked for."""

    def __init__(
        self, scorer: Scorer, descriptors: Callable[[int], Tensor], bags: Callable[[], Iterator[Bag]], slides: int
    ) -> None:
        self._scorer, self._descriptors, self._bags, self._slides = scorer, descriptors, bags, slides
        self.question = scorer.question

    def scores(self) -> list[Tensor]:
        return self._scorer.scores([self._descriptors(head) for head in range(len(self._scorer.heads))])

    def log_probabilities(self) -> Tensor:
        return self._scorer.model.fusion.log_probabilities(self.scores())

    def embeddings(self, unit: bool = True) -> Tensor:
        found = self._descriptors([isinstance(head, Network) for head in self._scorer.heads].index(True))
        return normalize(found) if unit else found

    def distances(self, task: str | None = None) -> Tensor:
        shapes = [shape for shape in self._scorer.model.shapes if task in (None, shape.task)]
        return distances(shapes, self._bags()).amin(1) if shapes else torch.zeros(self._slides)
