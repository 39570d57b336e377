"""The linear head: logistic regression on a bag's mean row, trained by rounds of summed, clipped gradients."""

from collections.abc import Iterable, Sequence
from typing import Self, cast

import torch
from torch import Tensor
from torch.nn.functional import linear, pad

from fedslide.common.bags import Bag
from fedslide.common.heads.fine_tuning import refitted_layer
from fedslide.common.heads.protocol import Fitting, Head, NoisedFitting, Shots
from fedslide.common.sums.gradients import BIAS_INPUT, LinearGradient, Whitening
from fedslide.common.sums.scatter import Scatter
from fedslide.common.sums.statistics import BatchStatistics, counts_of

ROUNDS, MOMENTUM, LAST_RATE = 30, 0.74, 0.52
# A step on a summed gradient is one over: so many times its noise, plus its patients over the greatest rate.
CAUTION, GREATEST_RATE = 11.0, 29.0
# A task's rows learn at half the rate if its new patients are as few as so many times a gradient's noise.
FEW_PATIENTS = 4.0
OLD_RATE, OLD_RATE_FROM_SHARE = 0.3, 0.1
WHITENING_POWER, RIDGE, BETWEEN_WEIGHT, MOST_DIRECTIONS = 0.31, 0.05, 0.25, 64
# Shares of the log prior that are taken off the logits: by the loss, and afterwards.
PRIOR_IN_LOSS, PRIOR_AFTER = 0.1, 0.5


class LinearHead(Head):
    kind, usual_share, budget_share = "linear", 1.0, 0.549
    describes_apart = True
    weight: Tensor  # [classes, D]
    bias: Tensor
    priors: Tensor
    """Added to the scores, and no part of what is trained."""

    @classmethod
    def fit(cls, stage: Fitting) -> Self:
        stage = cast(NoisedFitting, stage)
        centre, whitening = whitened(list(stage.statistics().values()))
        classes, earlier = len(stage.classes), stage.earlier(cls)
        weight, bias = torch.zeros(classes, len(centre)), torch.zeros(classes)
        if earlier:
            known = len(earlier.bias)
            weight[:known], bias[:known] = earlier.weight, earlier.bias + earlier.weight @ centre
        log_prior, velocity = _log_prior(stage), torch.zeros(())
        for number in range(ROUNDS):
            wanted = LinearGradient(
                weight=weight, bias=bias + PRIOR_IN_LOSS * log_prior, centre=centre, whitening=whitening
            )
            total = stage.total(wanted, cls.budget_share / ROUNDS, rehearsed=1 / ROUNDS)
            # A true gradient's rows sum to zero, so their mean is all noise.
            velocity = MOMENTUM * velocity + total.values - total.values.mean(0)
            step = velocity * _rates(stage, total.noise)[:, None] * (1 - (1 - LAST_RATE) * number / ROUNDS)
            weight, bias = weight - whitening(step[:, :-1]), bias - BIAS_INPUT * step[:, -1]
        return cls(weight=weight, bias=bias - weight @ centre, priors=-PRIOR_AFTER * log_prior)

    def describe(self, bags: Iterable[Bag]) -> Tensor:
        return torch.stack([bag.regions.mean(0) for bag in bags]).cpu()

    def describer(self) -> bytes:
        return b"mean row"

    def scores(self, descriptors: Tensor) -> Tensor:
        return linear(descriptors, self.weight, self.bias + self.priors)

    def relevance(self, bag: Bag, descriptor: Tensor, slopes: Tensor) -> Tensor:
        return (bag.regions.cpu() - descriptor) @ (slopes @ self.weight) / len(bag)

    def to(self, device: torch.device) -> Self:
        """It is too small to gain from a GPU."""
        return self

    def fits(self, classes: int, features: int) -> bool:
        found = [(part.dtype, *part.shape) for part in (self.weight, self.bias, self.priors)]
        return found == [(torch.float32, classes, *rest) for rest in ((features,), (), ())]

    def adapted(self, shots: Shots) -> tuple[Self, float]:
        weight, bias, priors = map(shots.extended, (self.weight, self.bias, self.priors))
        return self.replace(weight=refitted_layer(weight, bias + priors, shots), bias=bias, priors=priors), 0


def whitened(batches: Sequence[BatchStatistics]) -> tuple[Tensor, Whitening]:
    """The centre, and a map that damps the widest directions about it and leaves rows about one long.

    Noise is the same in all directions, and without the map the widest few would take all of a clipped gradient.
    """
    counts, means = counts_of(batches).float(), torch.cat([batch.slide_means for batch in batches])
    centre = counts / counts.sum() @ means
    between = Scatter(directions=(BETWEEN_WEIGHT * counts[:, None]).sqrt() * (means - centre), remainder=0, count=0)
    scatter = Scatter.total([*(batch.slide_scatter for batch in batches), between]).leading(MOST_DIRECTIONS)
    values = scatter.directions.square().sum(1)
    kept = values > 1e-6 * values.max()
    directions, values = scatter.directions[kept] / values[kept, None].sqrt(), values[kept]
    # The last entry stands for all the other directions.
    values, sizes = pad(values, (0, 1)), pad(torch.ones_like(values), (0, 1), value=len(centre) - len(values))
    gains = (values + scatter.remainder + RIDGE * values.max() + 1e-9) ** -WHITENING_POWER
    gains /= (sizes @ (gains.square() * (values + scatter.remainder + 1e-9)) / scatter.count).sqrt()
    return centre, Whitening(directions=directions, gains=gains[:-1], rest=float(gains[-1]))


def _log_prior(stage: NoisedFitting) -> Tensor:
    """A class whose count may be noise alone is not favoured for being rare."""
    counts = stage.patients.clamp_min(1)
    log_prior = counts.where(counts > 2 * stage.count_noise, counts.max()).log()
    return log_prior - log_prior.mean()


def _rates(stage: NoisedFitting, noise: float) -> Tensor:
    """Each row learns by how much of its task is new, so that a small stage's noise undoes little of the past."""
    tasks = [name.task for name in stage.classes]
    same_task = torch.tensor([[task == other for other in tasks] for task in tasks]).float()
    new, everyone = same_task @ stage.newcomers, (same_task @ stage.patients).clamp_min(1)
    arrived = float(stage.newcomers.sum())
    old_rate = OLD_RATE * min(1, arrived / max(float(stage.patients.sum()), 1) / OLD_RATE_FROM_SHARE)
    shares = (new / everyone * new / (new + FEW_PATIENTS * noise)).clamp_min(old_rate)
    return shares / (CAUTION * noise + arrived / GREATEST_RATE)
