"""What a finished network and its Gaussians make of the patients that they were fitted to."""

import math

import torch
from torch import Tensor

from fedslide.common.privacy.clipping import Factors
from fedslide.common.sums.protocol import ROUNDING, Over, Slides, Sum, task_columns

FURTHEST, FURTHEST_FROM_USUAL = 2.0, 0.6


class Embeddings(Sum):
    """Unit slide embeddings. Their class means are the PPGD references."""

    kind, over, audited_as = "references", Over.CLASS, "Assessment"
    width: int

    @property
    def shape(self) -> tuple[int, ...]:
        return (self.width,)

    @property
    def bound(self) -> float:
        return ROUNDING

    def terms(self, slides: Slides) -> Tensor:
        assert slides.candidate
        return slides.candidate.embeddings()


class Distances(Sum):
    """From a slide's own task."""

    kind, over, audited_as = "distances", Over.BATCH, "Assessment"

    @property
    def shape(self) -> tuple[int, ...]:
        return (1,)

    @property
    def bound(self) -> float:
        return 30

    def terms(self, slides: Slides) -> Tensor:
        assert slides.candidate
        return slides.candidate.distances(slides.task)[:, None]


class TaskDistances(Sum):
    """For each of the candidate's tasks: its patients, and their distances from it."""

    kind, over, audited_as = "task distances", Over.SITE, "Assessment"
    tasks: tuple[str, ...]

    @property
    def shape(self) -> tuple[int, ...]:
        return len(self.tasks), 2

    @property
    def bound(self) -> float:
        return math.hypot(1, FURTHEST)

    def factors(self, slides: Slides) -> Factors:
        assert slides.candidate
        own = task_columns(slides, self.tasks)
        far = (own * torch.stack([slides.candidate.distances(task) for task in self.tasks], 1)).sum(1)
        return [(own, torch.column_stack(self._columns(far)))]

    def _columns(self, far: Tensor) -> list[Tensor]:
        return [torch.ones(len(far)), far.clamp(-FURTHEST, FURTHEST)]


class TaskSpreads(TaskDistances):
    """The distances again, with and without their signs. Their zero is now roughly known, so the bound is tighter."""

    kind = "task spreads"

    @property
    def bound(self) -> float:
        return math.sqrt(2) * FURTHEST_FROM_USUAL

    def _columns(self, far: Tensor) -> list[Tensor]:
        near = far.clamp(-FURTHEST_FROM_USUAL, FURTHEST_FROM_USUAL)
        return [near, near.abs()]
