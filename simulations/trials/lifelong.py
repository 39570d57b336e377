"""ADaFGrad's metrics of lifelong learning, as pure functions."""

import numpy as np

from fedslide.common.questions.scores import Floats, Integers, mean_of

# Below, `history [stages, tasks]` holds each task's score after each stage, and `arrival [tasks]` the stage that
# first taught it. The paper's case is task t in stage t, where "the tasks before the last stage" are its T - 1.


def running_mean(history: Floats, arrival: Integers) -> float | None:
    """Eq. 12 (mACC): the mean over stages of the mean over the tasks seen so far."""
    seen = (row[(arrival <= stage) & ~np.isnan(row)] for stage, row in enumerate(history))
    return mean_of([mean_of(scores.tolist()) for scores in seen])


def backward_transfer(history: Floats, arrival: Integers) -> float | None:
    """Eq. 13 (BWT): the final score less the score on arrival."""
    last = len(history) - 1
    return mean_of([history[last, task] - history[first, task] for task, first in enumerate(arrival) if first < last])


def forward_transfer(history: Floats, arrival: Integers, untrained: Floats) -> float | None:
    """Eq. 14 (FWT): the score just before arrival less that of the untrained network."""
    return mean_of([history[first - 1, task] - untrained[task] for task, first in enumerate(arrival) if first > 0])


def forgetting(history: Floats, arrival: Integers) -> float | None:
    """Eq. 15 (FGT): the best score since arrival less the final one. Like BWT it is a mean over T - 1, not T."""
    last = len(history) - 1
    return mean_of(
        [history[first:, task].max() - history[last, task] for task, first in enumerate(arrival) if first < last]
    )
