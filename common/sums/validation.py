"""The sums over validation patients that a release is calibrated and gated on."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import one_hot

from fedslide.common.questions.classes import GREATEST_LOSS
from fedslide.common.sums.protocol import ROUNDING, Over, Slides, Sum

# Each bin's lower edge. The first bin also holds all that is below it.
PROBABILITY_EDGES = tuple(step / 50 for step in range(50))
DISTANCE_EDGES = tuple(step / 20 for step in range(81))
GREATEST_SCORES = (2, GREATEST_LOSS, 1)


class FusionScores(Sum):
    """The Brier score, the log-loss and the right answers, for each way to weigh the heads and each temperature."""

    kind, over, audited_as = "scores", Over.VALIDATION, "Assessment"
    shares: Tensor  # [ways, heads]
    temperatures: Tensor

    @property
    def shape(self) -> tuple[int, ...]:
        return 3, len(self.shares), len(self.temperatures)

    @property
    def bound(self) -> float:
        return math.hypot(*GREATEST_SCORES) * math.sqrt(math.prod(self.shape[1:]))

    def terms(self, slides: Slides) -> Tensor:
        assert slides.candidate
        fused = torch.tensordot(self.shares, torch.stack(list(slides.candidate.scores())), 1)
        outputs = (fused[:, None] / self.temperatures[:, None, None]).log_softmax(-1)
        brier = (outputs.exp() - one_hot(slides.labels, outputs.shape[-1])).square().sum(-1)
        losses = slides.candidate.question.losses(outputs, slides.labels)
        return torch.stack([brier, losses, outputs.argmax(-1) == slides.labels]).movedim(-1, 0)

    def is_possible(self, mean: Tensor) -> bool:
        return bool(mean.min() >= 0 and (mean.amax((1, 2)) <= ROUNDING * torch.tensor(GREATEST_SCORES)).all())


class Tally(NamedTuple):
    answers: Tensor  # by the answer's probability
    right_answers: Tensor
    distances: Tensor  # by the distance from the nearest task
    lost: Tensor
    """Patients whom the release gets right and the candidate wrong, when both choose among the release's classes."""
    gained: Tensor

    @classmethod
    def of(cls, total: Tensor) -> "Tally":
        return cls(*total.split([len(PROBABILITY_EDGES), len(PROBABILITY_EDGES), len(DISTANCE_EDGES), 1, 1]))


class Histograms(Sum):
    """A `Tally`, as one vector."""

    kind, over, audited_as = "histograms", Over.VALIDATION, "Tallies"

    @property
    def shape(self) -> tuple[int, ...]:
        return (2 * len(PROBABILITY_EDGES) + len(DISTANCE_EDGES) + 2,)

    @property
    def bound(self) -> float:
        return 2 * ROUNDING

    def terms(self, slides: Slides) -> Tensor:
        assert slides.candidate
        far, changes = slides.candidate.distances(), lost_and_gained(slides)
        return tally_of(slides.candidate.log_probabilities(), slides.labels, far, torch.column_stack(changes))

    def is_possible(self, mean: Tensor) -> bool:
        tally = Tally.of(mean)
        most = max(part.sum() for part in (tally.answers, tally.distances, tally.lost + tally.gained))
        return bool(mean.min() >= 0 and most <= ROUNDING and (tally.right_answers <= tally.answers + 1e-4).all())


def tally_of(outputs: Tensor, truth: Tensor, far: Tensor | None = None, changes: Tensor | None = None) -> Tensor:
    """Each slide's `Tally`, as a row."""
    sureness, answers = outputs.exp().max(1)
    binned, zeros = in_bins(sureness, PROBABILITY_EDGES), torch.zeros(len(truth), 2)
    by_distance = in_bins(zeros[:, 0].contiguous() if far is None else far, DISTANCE_EDGES)
    right = binned * (answers == truth)[:, None]
    return torch.column_stack([binned, right, by_distance, zeros if changes is None else changes]).float()


def lost_and_gained(slides: Slides) -> tuple[Tensor, Tensor]:
    """Among the release's own classes, so that new rivals explain nothing. A new class is wrong in both."""
    assert slides.candidate
    was_right = is_right = torch.zeros_like(slides.labels, dtype=torch.bool)
    if release := slides.release:
        old = torch.tensor([slides.candidate.question.options.index(name) for name in release.question.options])
        outputs = release.log_probabilities(), slides.candidate.log_probabilities()[:, old]
        was_right, is_right = (old[each.argmax(1)] == slides.labels for each in outputs)
    return was_right & ~is_right, is_right & ~was_right


def in_bins(values: Tensor, edges: Sequence[float]) -> Tensor:
    return one_hot(torch.bucketize(values, torch.tensor(edges[1:]), right=True), len(edges))
