"""The one place where a site computes a sum."""

import math
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import one_hot

from fedslide.client.batches.records import Batch, Cell, Profile, cell_of
from fedslide.client.cohorts.apart import NOBODY, Apart
from fedslide.client.cohorts.loader import BagLoader
from fedslide.client.cohorts.patients import patient_means
from fedslide.client.cohorts.slide import Slide
from fedslide.client.exchange.statistics import describe
from fedslide.client.privacy.gate import NeedsNoiseError
from fedslide.client.privacy.groups import validation_groups
from fedslide.client.privacy.noising import Parts
from fedslide.client.training.local import Trainer
from fedslide.common.exchange.messages import Collect, UnusableError
from fedslide.common.model import Model
from fedslide.common.privacy.clipping import Factors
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
        self, request: Collect, store: Store, loader: BagLoader, trainer: Trainer, device: torch.device
    ) -> None:
        self._store, self._loader, self._trainer, self._device = store, loader, trainer, device
        self._request, self._profile = request, store.require(Profile)
        self.unreadable: dict[str, str] = {}
        self._candidate = Scorer(request.candidate, device) if request.candidate else None
        self._release = Scorer(store.require(Model, request.against), device) if request.against else None

    def parts(self, width: int) -> Parts:
        """For a sum under noise. Whether it fails may not depend on who is here, since a refusal would tell."""
        request, apart = self._request, Apart(self._store, self._loader, width)
        (wanted,), noise = request.sums, request.noise
        assert noise and isinstance(wanted, Sum)
        classes = {name: label for label, name in enumerate(noise.classes)}
        # Blank slides of every class, at two counts: what works on both works on any patients.
        for extra in ([0], [0, 0]):
            labels = [*classes.values(), *extra]
            self._factors(wanted, apart, [NOBODY] * len(labels), labels)
        slides, labels, fractions = [NOBODY], [0], [0.0]
        for name, fraction in zip(request.batches, noise.fractions, strict=True):
            batch = self._store.get(Batch, name.number) if name.site == self._profile.name else None
            if batch and batch.spec.width == width:
                for slide in batch.validation if wanted.over == Over.VALIDATION else batch.training:
                    if (label := classes.get(slide.class_name)) is not None:
                        slides.append(slide)
                        labels.append(label)
                        fractions.append(fraction)
        factors = self._factors(wanted, apart, slides, labels)
        self.unreadable = apart.unreadable
        rows = [row for row, slide in enumerate(slides) if row and slide.path not in apart.unreadable]
        kept = torch.tensor(rows, dtype=torch.long)
        return Parts(
            [slides[row] for row in rows],
            [fractions[row] for row in rows],
            [(left[kept], right[kept]) for left, right in factors],
        )

    def _factors(self, wanted: Sum, apart: Apart, slides: Sequence[Slide], labels: Sequence[int]) -> Factors:
        assert self._request.noise
        candidate, release = (
            apart.answers(each, slides) if each else None for each in (self._candidate, self._release)
        )
        given = Slides(apart.bags(slides), None, torch.tensor(labels), candidate, release, partial(apart.rows, slides))
        try:
            factors = wanted.factors(given)
            if wanted.over == Over.CLASS:
                factors = [(one_hot(given.labels, len(self._request.noise.classes)), factors[0][1])]
            if any(factor.shape[:-1] != (len(slides),) for pair in factors for factor in pair):
                raise ValueError("its terms are not one to a slide")
            if sum(left.shape[1] * right.shape[1] for left, right in factors) != math.prod(self._request.shape):
                raise ValueError("its sum is not of the shape that it states")
        except (AssertionError, IndexError, RuntimeError, ValueError) as error:
            raise UnusableError(f"The coordinator's request is unusable: {error!r}.") from error
        return factors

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
                    if (batch := self._store.require(Batch, name.number)).private:
                        raise NeedsNoiseError
                    yield from self._of_batch(wanted, batch)

    def _of_batch(self, wanted: AnySum[Any], batch: Batch) -> Iterator[Summed]:
        if isinstance(wanted, CohortStatistics):
            matrix, policy = wanted.sketch_matrix.to(self._device), batch.policy or self._profile.policy
            yield describe(batch, self._loader, matrix, policy), batch.cells()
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
        candidate, release = answers
        bags, rows = self._loader.bags(slides), partial(Apart(self._store, self._loader, 1).rows, slides)
        return wanted.terms(Slides(bags, task, labels, candidate, release, rows)).view(len(slides), *wanted.shape)


def _subtotal(wanted: Sum, slides: Sequence[Slide], terms: Tensor, task: str | None) -> Subtotal:
    parts = patient_means(slides, terms).flatten(1)
    parts *= (wanted.bound / parts.norm(dim=1, keepdim=True)).clamp_max(1)
    return Subtotal(total=parts.sum(0).view(wanted.shape), patients=len(parts), task=task)
