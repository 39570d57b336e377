"""The one place where a site computes a sum."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from fedslide.client.batches.records import Batch, Cell, Profile, cell_of
from fedslide.client.cohorts.loader import BagLoader
from fedslide.client.cohorts.patients import patient_means
from fedslide.client.cohorts.slide import Slide
from fedslide.client.exchange.statistics import describe
from fedslide.client.privacy.groups import validation_groups
from fedslide.client.training.local import Trainer
from fedslide.common.exchange.messages import Collect
from fedslide.common.model import Model
from fedslide.common.release.scorer import Scorer
from fedslide.common.storage.store import Store
from fedslide.common.sums.protocol import AnySum, Over, Slides, Subtotal, Sum
from fedslide.common.sums.statistics import BatchStatistics, CohortStatistics
from fedslide.common.sums.weight_change import WeightChange

Summed = tuple[Subtotal | BatchStatistics, Sequence[Cell]]
"""With every set of patients that it depends on."""


class Summing:
    """The work on one request."""

    def __init__(
        self, request: Collect, store: Store, loader: BagLoader, trainer: Trainer, device: torch.device, secret: str
    ) -> None:
        self._store, self._loader, self._trainer, self._device, self._secret = store, loader, trainer, device, secret
        self._request, self._profile = request, store.require(Profile)
        self._candidate = Scorer(request.candidate, device) if request.candidate else None
        self._release = Scorer(store.require(Model, request.against), device) if request.against else None

    def subtotals(self, wanted: AnySum[Any]) -> Iterator[Summed]:
        if isinstance(wanted, WeightChange):
            change, cells = self._trainer.train(wanted)
            yield Subtotal(total=change), cells
        elif wanted.over == Over.VALIDATION:
            assert self._request.candidate and isinstance(wanted, Sum)
            own = [name.number for name in self._request.candidate.batches if name.site == self._profile.name]
            for group in validation_groups(self._store, own):
                terms = self._terms(wanted, group.slides, group.task)
                yield _subtotal(wanted, group.slides, terms, group.task), [cell_of(group.slides)]
        else:
            for name in self._request.batches:
                if name.site == self._profile.name:
                    yield from self._of_batch(wanted, self._store.require(Batch, name.number))

    def _of_batch(self, wanted: AnySum[Any], batch: Batch) -> Iterator[Summed]:
        if isinstance(wanted, CohortStatistics):
            matrix, policy = wanted.sketch_matrix.to(self._device), batch.policy or self._profile.policy
            yield describe(batch, self._loader, matrix, policy, self._secret), batch.cells()
            return
        assert isinstance(wanted, Sum)
        slides, terms = batch.training, self._terms(wanted, batch.training, batch.task)
        for label in sorted({slide.label for slide in slides}) if wanted.over == Over.CLASS else [None]:
            rows = [row for row, slide in enumerate(slides) if label in (None, slide.label)]
            yield _subtotal(wanted, [slides[row] for row in rows], terms[rows], batch.task), batch.cells()

    def _terms(self, wanted: Sum, slides: Sequence[Slide], task: str | None) -> Tensor:
        classes = self._candidate.model.classes if self._candidate else ()
        labels = torch.tensor([classes.index(slide.class_name) for slide in slides if classes])
        answers = (self._loader.answers(each, slides) if each else None for each in (self._candidate, self._release))
        return wanted.terms(Slides(self._loader.bags(slides), task, labels, *answers)).view(len(slides), *wanted.shape)


def _subtotal(wanted: Sum, slides: Sequence[Slide], terms: Tensor, task: str | None) -> Subtotal:
    parts = patient_means(slides, terms).flatten(1)
    parts *= (wanted.bound / parts.norm(dim=1, keepdim=True)).clamp_max(1)
    return Subtotal(total=parts.sum(0).view(wanted.shape), patients=len(parts), task=task)
