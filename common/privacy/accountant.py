"""Gaussian differential privacy (Dong, Roth and Su), without subsampling.

A patient who adds a vector of length C to a sum with noise of deviation sigma spends (C / sigma)². Spending adds up
exactly, even where each sum is chosen after seeing the last, so long as the total has a fixed cap (Koskela et al.).
"""

import math
from bisect import bisect_left
from functools import cache
from typing import Annotated

from pydantic import Field, TypeAdapter, ValidationError

from fedslide.common.runtime.errors import InputError
from fedslide.common.storage.records import Record

DELTA = 1e-5
DEFAULT_EPSILON, GREATEST_EPSILON = 8.0, 100.0
Epsilon = Annotated[float, Field(ge=1e-3, le=GREATEST_EPSILON)]
_STEP, _STEPS = 1e-9, range(1, 200 * 10**9)


class Promise(Record):
    """What holds for the patients of a release that has noise in it."""

    epsilon: float
    """The largest that any site has chosen."""
    delta: float = DELTA
    complete: bool
    """It holds only noised sums, and so descends from no release without noise."""
    waived_by: tuple[str, ...] = ()
    """The sites that asked no budget for their own patients."""


def check_epsilon(given: object) -> float:
    try:
        return float(TypeAdapter(Epsilon).validate_python(given))
    except ValidationError:
        raise InputError(
            f"--epsilon {given} is not a budget. Give a number from 0.001 to {GREATEST_EPSILON:g}, such as 8, or none."
        ) from None


def delta_of(epsilon: float, mu: float) -> float:
    below, above = (math.erfc((epsilon / mu + side * mu / 2) / math.sqrt(2)) / 2 for side in (-1, 1))
    return below - math.exp(epsilon) * above


@cache
def budget_of(epsilon: float) -> float:
    """The most that one patient may spend, rounded down."""
    return (_STEP * bisect_left(_STEPS, True, key=lambda step: delta_of(epsilon, _STEP * step) > DELTA)) ** 2


def epsilon_of(spent: float) -> float:
    if not spent:
        return 0
    return _STEP * bisect_left(_STEPS, True, key=lambda step: delta_of(_STEP * step, math.sqrt(spent)) <= DELTA)
