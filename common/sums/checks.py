"""The few numbers over validation patients that a release under noise is calibrated and gated on."""

import math

import torch
from torch import Tensor

from fedslide.common.privacy.clipping import Factors
from fedslide.common.sums.protocol import Over, Slides, Sum, task_columns
from fedslide.common.sums.validation import in_bins, lost_and_gained

SURENESS_EDGES = (0.0, 0.5, 0.7, 0.8, 0.9, 0.96)
CURVATURE_WEIGHT = 0.5


class FusionSlopes(Sum):
    """The log-loss's slope in the log of each head's weight, and then its weighted curvature."""

    kind, over, audited_as = "fusion slopes", Over.VALIDATION, "Assessment"
    weights: Tensor  # [heads]

    @property
    def shape(self) -> tuple[int, ...]:
        return len(self.weights), 1 + len(self.weights)

    @property
    def bound(self) -> float:
        return 4

    def terms(self, slides: Slides) -> Tensor:
        assert slides.candidate
        scores = torch.stack(list(slides.candidate.scores()), 1) * self.weights[:, None]
        chances = scores.sum(1, keepdim=True).softmax(-1)
        scores = scores - (chances * scores).sum(-1, keepdim=True)
        slopes = -scores[torch.arange(len(scores)), :, slides.labels]
        return torch.cat([slopes[..., None], CURVATURE_WEIGHT * (chances * scores) @ scores.mT], -1)


class Sureness(Sum):
    """The right answers and the wrong ones, by their probability."""

    kind, over, audited_as = "sureness", Over.VALIDATION, "Tallies"

    @property
    def shape(self) -> tuple[int, ...]:
        return 2, len(SURENESS_EDGES)

    @property
    def bound(self) -> float:
        return 1

    def factors(self, slides: Slides) -> Factors:
        assert slides.candidate
        sureness, answers = slides.candidate.log_probabilities().exp().max(1)
        right = answers == slides.labels
        return [(torch.column_stack([right, ~right]), in_bins(sureness, SURENESS_EDGES))]


class Verdicts(Sum):
    """For each task: the right answers, the wrong ones, and those lost and gained since the last release."""

    kind, over, audited_as, usual_length = "verdicts", Over.VALIDATION, "Tallies", 0.75
    tasks: tuple[str, ...]

    @property
    def shape(self) -> tuple[int, ...]:
        return len(self.tasks), 4

    @property
    def bound(self) -> float:
        return math.sqrt(2)

    def factors(self, slides: Slides) -> Factors:
        assert slides.candidate
        right = slides.candidate.log_probabilities().argmax(1) == slides.labels
        return [(task_columns(slides, self.tasks), torch.column_stack([right, ~right, *lost_and_gained(slides)]))]
