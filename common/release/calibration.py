"""Fitting a release's fusion and thresholds to the sites' summed validation scores. These are pure functions."""

import math
from collections.abc import Sequence
from itertools import product

import torch
from torch import Tensor

from fedslide.common.release.abstention import Thresholds
from fedslide.common.release.fusion import Fusion
from fedslide.common.settings import Settings
from fedslide.common.sums.protocol import Subtotal
from fedslide.common.sums.validation import DISTANCE_EDGES, PROBABILITY_EDGES, Tally

TEMPERATURES = tuple(2 ** (step / 8) for step in range(-16, 41))
FIRST_OF_TWO_SHARES = (0.0, 0.05, 0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9, 0.95, 0.98, 1.0)
PATIENTS_TO_CALIBRATE = 10
# The summed score that a fusion must gain for each unit of squared distance from the default.
PULL_TO_DEFAULT = 0.25
# A few hundred patients leave the temperature loose, and too sure is the worse mistake. So it goes up to this many
# steps of the grid past the best, while the summed log-loss stays within their noise.
MOST_SOFTENING, LOG_LOSS_NOISE = 2, 1.0
# An answer that is likelier wrong than right is never `ok`, however well the validation patients went.
LOWEST_THRESHOLD = 0.5
# The furthest of fewer would be passed by over one known slide in twenty.
PATIENTS_FOR_A_DISTANCE = 20
NOTHING_IS_SURE = 1.01
# No number of patients can show a stated accuracy of 100%.
HIGHEST_TO_SHOW = 0.99


def ways_to_share(usual: Fusion) -> list[tuple[float, ...]]:
    """The fixed grid that the heads' shares are chosen from."""
    if len(usual.shares) == 2:
        ways = [(share, 1 - share) for share in FIRST_OF_TWO_SHARES]
    else:
        fifths = product(range(6), repeat=len(usual.shares))
        ways = [tuple(part / 5 for part in parts) for parts in fifths if sum(parts) == 5]  # type: ignore[misc]
    return list(dict.fromkeys([*ways, usual.shares]))


def fit_fusion(scores: Sequence[Subtotal], usual: Fusion) -> tuple[Fusion, bool]:
    """The shares of least Brier score at their softest temperature that fits, and whether patients were enough.

    The Brier score is the better guide to accuracy, and log-loss to how sure an answer should be.
    """
    if sum(score.patients for score in scores) < PATIENTS_TO_CALIBRATE:
        return usual, False
    # Without the pull, a few patients who are all right would choose the sharpest temperature there is.
    ways = ways_to_share(usual)
    apart = (5 * (torch.tensor(ways) - torch.tensor(usual.shares))).square().sum(1, keepdim=True) / 2
    brier, log_loss, _ = added_up(scores) + PULL_TO_DEFAULT * (apart + torch.tensor(TEMPERATURES).log().square())
    way = int(brier.amin(1).argmin())
    best = int(log_loss[way].argmin())
    softer = log_loss[way, best : best + MOST_SOFTENING + 1]
    softest = best + int((softer <= softer[0] + LOG_LOSS_NOISE).nonzero().max())
    return Fusion(shares=ways[way], temperature=TEMPERATURES[softest]), True


def added_up(subtotals: Sequence[Subtotal]) -> Tensor:
    return torch.stack([subtotal.total for subtotal in subtotals]).sum(0)


def less_an_error(accuracy: float, patients: float) -> float:
    """Wilson's lower bound, at one standard error. The lowest of many thresholds to pass has usually passed by luck."""
    error = math.sqrt(max(accuracy * (1 - accuracy), 0) / patients + 1 / (2 * patients) ** 2)
    return (accuracy + 1 / (2 * patients) - error) / (1 + 1 / patients)


def can_show(accuracy: float, patients: float) -> bool:
    """Whether so many patients would bear that accuracy out, if they were all right. For 95% it takes 19."""
    return patients > 0 and less_an_error(1, patients) >= min(accuracy, HIGHEST_TO_SHOW) - 1e-6


def fit_thresholds(tallies: Sequence[Subtotal], settings: Settings, has_shapes: bool) -> Thresholds:
    patients, default = sum(tally.patients for tally in tallies), Thresholds()
    if patients < PATIENTS_TO_CALIBRATE:
        return default.replace(least_probability=NOTHING_IS_SURE)
    # Patients in each bin or a higher one.
    answers, right, far, *_ = (part.double().flip(0).cumsum(0).flip(0).tolist() for part in Tally.of(added_up(tallies)))
    # Of the thresholds that reach the stated accuracy, the lowest that does so by a standard error, or else the safest.
    assured = {
        edge: min(less_an_error(correct / count, count), settings.stated_accuracy)
        for edge, count, correct in zip(PROBABILITY_EDGES, answers, right, strict=True)
        if edge >= LOWEST_THRESHOLD
        and can_show(settings.stated_accuracy, count)
        and correct >= settings.stated_accuracy * count - 1e-6
    }
    # A new slide is as likely as any validation patient to be the furthest, so it counts as one of them.
    allowed = settings.unfamiliar_share * (patients + 1) - 1
    near = next(
        (edge for edge, count in zip(DISTANCE_EDGES, far, strict=True) if count <= max(allowed, 0)), DISTANCE_EDGES[-1]
    )
    return Thresholds(
        least_probability=max(assured, key=assured.__getitem__, default=NOTHING_IS_SURE),
        greatest_distance=near
        if patients >= PATIENTS_FOR_A_DISTANCE and has_shapes
        else max(near, default.greatest_distance),
        stated_accuracy=settings.stated_accuracy,
    )
