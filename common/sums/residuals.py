"""How patients' mean rows lie about published points. Under noise these take the place of cohort statistics.

Only a residual's direction is summed, with its length apart, so that nothing need be known of the features' scale.
"""

import math

import torch
from torch import Tensor
from torch.nn.functional import normalize, one_hot

from fedslide.common.privacy.clipping import Factors
from fedslide.common.sums.protocol import Over, Slides, Sum

COUNT_WEIGHT, LENGTH_WEIGHT = 0.4, 0.5


class Residuals(Sum):
    """For each group of classes: the patients, their residuals' lengths, and their directions."""

    kind, over = "residuals", Over.SITE
    groups: tuple[int, ...]
    """Each class's."""
    origins: Tensor  # [groups, D]

    @property
    def shape(self) -> tuple[int, ...]:
        return len(self.origins), 2 + self.origins.shape[1]

    @property
    def bound(self) -> float:
        return math.hypot(1, COUNT_WEIGHT, LENGTH_WEIGHT)

    def factors(self, slides: Slides) -> Factors:
        groups = torch.tensor(self.groups)[slides.labels]
        residuals = slides.rows().double() - self.origins[groups]
        lengths = residuals.square().mean(1).sqrt()
        columns = [torch.full_like(lengths, COUNT_WEIGHT), LENGTH_WEIGHT * lengths, normalize(residuals)]
        return [(one_hot(groups, len(self.origins)), torch.column_stack(columns))]


class Products(Sum):
    """The scatter of unit residuals about their class."""

    kind, over = "products", Over.SITE
    means: Tensor  # [classes, D]

    @property
    def shape(self) -> tuple[int, ...]:
        return self.means.shape[1], self.means.shape[1]

    @property
    def bound(self) -> float:
        return 1

    def factors(self, slides: Slides) -> Factors:
        directions = normalize(slides.rows().double() - self.means[slides.labels])
        return [(directions, directions)]
