"""The closed-form head: a linear discriminant on the sketch, solved from sums of cohort statistics."""

from collections.abc import Iterable, Sequence
from typing import Any, Self

import torch
from torch import Tensor

from fedslide.common.bags import Bag
from fedslide.common.heads.moments import SCALE, Moments, sum_moments
from fedslide.common.heads.protocol import Fitting, Head, Shots
from fedslide.common.storage.tensor_records import TensorRecord
from fedslide.common.sums.protocol import AnySum
from fedslide.common.sums.scatter import Precision, Scatter
from fedslide.common.sums.sketch import (
    SKETCH_POWER,
    SKETCH_WIDTH,
    Directions,
    check_directions,
    fingerprint,
    random_features,
    sketch_matrix,
    sketches_of,
)
from fedslide.common.sums.statistics import CohortStatistics

# Every site is sent each model. With all of the scatter, a model would grow with the number of sites.
DIRECTIONS_KEPT = 512
# In adapting, what the federation knows of a class, and of a hospital's common offset, counts as so many patients.
CLASS_PRIOR_PATIENTS, NEW_CLASS_PRIOR_PATIENTS, OFFSET_PRIOR_PATIENTS = 3.0, 1.0, 3.0
UNSEEN_ALLOWANCE = 0.2
# Means of a few patients are rough in every direction, and most of all in those that the head trusts most.
LEAST_ADAPTED_SHRINKAGE = 1.0


class SketchMatrix(TensorRecord):
    matrix: Directions


def _matrix(stage: Fitting) -> Directions:
    return stage.once(SketchMatrix, lambda: SketchMatrix(matrix=sketch_matrix(stage.spec.width, stage.seed))).matrix


class ClosedFormHead(Head):
    kind, usual_share, describes_apart = "closed_form", 0.8, True
    matrix: Directions  # [D, 4096], the sketch's random directions
    moments: Moments
    weight: Tensor  # [classes, 4096]
    bias: Tensor  # [classes]

    @classmethod
    def sums(cls, stage: Fitting) -> Sequence[AnySum[Any]]:
        return [CohortStatistics(sketch_matrix=_matrix(stage))]

    @classmethod
    def fit(cls, stage: Fitting) -> Self:
        batches, matrix = stage.statistics(), _matrix(stage)
        sites = [name.site for name in batches]
        moments = sum_moments(sites, list(batches.values()), stage.classes, matrix, stage.settings)
        return cls.solve(matrix, moments).to_share()

    @classmethod
    def solve(cls, matrix: Directions, moments: Moments, **fields: object) -> Self:
        """With an allowance for each class.

        A class mean carries the marks of the hospitals that it came from, and so lies further from a new hospital's
        slides than it should. That costs most to the classes from few sites.
        """
        means = moments.means.double()
        centre = means.mean(0)
        precision = Precision(moments.scatter, moments.shrinkage)
        weight = precision(means - centre)
        products = weight @ (means - centre).T
        # Noise on a mean puts it further from every slide, by a known amount.
        lengths = products.diag() - (0 if moments.noise is None else moments.noise * precision.trace())
        apart = (
            (lengths[:, None] + lengths - 2 * products)
            .fill_diagonal_(torch.inf)
            .amin(1)
            .nan_to_num(posinf=0)
            .clamp_min(0)
        )
        bias = moments.allowances * apart - lengths / 2 - weight @ centre
        gain, margin = moments.gain, float(apart.median()) / 2
        if moments.greatest_margin and gain * margin > moments.greatest_margin:
            gain = moments.greatest_margin / margin
        weight, bias = gain * weight, gain * bias
        bias += 0 if moments.priors is None else moments.priors
        return cls(matrix=matrix, moments=moments, weight=weight.float(), bias=bias.float(), **fields)

    def to_share(self) -> Self:
        """The scatter's rows are the sites' own, one after another. Its leading directions show only their total."""
        scatter = self.moments.scatter
        products = scatter.directions @ scatter.directions.T if len(scatter.directions) <= DIRECTIONS_KEPT else None
        if products is not None and (products - products.diag().diag()).abs().sum() <= 1e-3 * products.trace():
            return self  # It is so already, and an exported file should be the release to the byte.
        return self.replace(moments=self.moments.replace(scatter=scatter.leading(DIRECTIONS_KEPT)))

    def describe(self, bags: Iterable[Bag]) -> Tensor:
        return sketches_of(bags, self.matrix)

    def describer(self) -> bytes:
        return fingerprint(self.matrix)

    def scores(self, descriptors: Tensor) -> Tensor:
        return torch.addmm(self.bias, descriptors, self.weight.T) / SCALE

    def relevance(self, bag: Bag, descriptor: Tensor, slopes: Tensor) -> Tensor:
        means, device = descriptor ** (1 / SKETCH_POWER), self.matrix.device
        slopes = slopes / SCALE @ self.weight * SKETCH_POWER * descriptor / means.clamp_min(1e-30) / len(bag)
        pieces = random_features(bag.regions.to(device), self.matrix)
        along = slopes.to(device)
        return torch.cat([features @ along for features in pieces]).cpu() - means @ slopes

    def to(self, device: torch.device) -> Self:
        return self.replace(matrix=self.matrix.to(device))

    def fits(self, classes: int, features: int) -> bool:
        try:
            check_directions(self.matrix, features)
        except ValueError:
            return False
        found = [(part.dtype, *part.shape) for part in (self.weight, self.bias)]
        return found == [(torch.float32, classes, SKETCH_WIDTH), (torch.float32, classes)]

    def to_score(self) -> Self:
        scatter = self.moments.scatter
        return self.replace(moments=self.moments.replace(scatter=scatter.replace(directions=scatter.directions[:0])))

    def adapted(self, shots: Shots) -> tuple[Self, float]:
        """All classes move by the hospital's common offset, and those with slides move on towards them."""
        labels, sketches, learned = shots.labels, shots.descriptors, shots.labels < len(self.bias)
        moments = self.moments.replace(
            **{n: shots.extended(rows) for n, rows in self.moments if isinstance(rows, Tensor)}
        )
        counts = torch.tensor([len(patients) for patients in sketches], dtype=torch.float32)
        gaps = torch.stack([patients.mean(0) for patients in sketches]) - moments.means[labels]
        offset = (counts * learned) @ gaps / ((counts * learned).sum() + OFFSET_PRIOR_PATIENTS)
        trust = (counts / (counts + torch.where(learned, CLASS_PRIOR_PATIENTS, NEW_CLASS_PRIOR_PATIENTS)))[:, None]
        means = (moments.means + offset).index_add(0, labels, trust * (gaps - offset))
        residuals = torch.cat([patients - patients.mean(0) for patients in sketches])
        # The offset is a rough estimate. Scatter along it makes the head blind to its error.
        directions = torch.cat([residuals, moments.scatter.count**0.5 * offset[None]])
        scatter = Scatter.total([moments.scatter, Scatter(directions=directions, remainder=0, count=len(residuals))])
        # Unlike the classes with slides here, the others have never seen this hospital.
        allowances = torch.full_like(moments.allowances, UNSEEN_ALLOWANCE).index_fill(0, labels, 0)
        noise = (
            None
            if moments.noise is None
            else moments.noise.index_copy(0, labels, moments.noise[labels] * (1 - trust[:, 0]) ** 2)
        )
        adapted = self.solve(
            self.matrix.to(torch.device("cpu")),
            moments.replace(
                means=means,
                scatter=scatter,
                allowances=allowances,
                noise=noise,
                shrinkage=max(moments.shrinkage, LEAST_ADAPTED_SHRINKAGE),
            ),
        )
        return adapted.to_share(), 0
