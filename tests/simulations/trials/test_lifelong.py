import numpy as np
import pytest

from fedslide.simulations.trials import lifelong

# Rows are stages and columns tasks. Entries above the diagonal are scores before a task arrived.
HISTORY = np.array([[80.0, 55, 40], [90, 70, 60], [75, 72, 95]])
ARRIVAL = np.arange(3)


def test_lifelong_metrics_by_hand():
    assert lifelong.running_mean(HISTORY, ARRIVAL) == pytest.approx((80 + 160 / 2 + 242 / 3) / 3)
    assert lifelong.backward_transfer(HISTORY, ARRIVAL) == (-5 + 2) / 2
    assert lifelong.forgetting(HISTORY, ARRIVAL) == (15 + 0) / 2
    assert lifelong.forward_transfer(HISTORY, ARRIVAL, np.array([1.0, 50, 45])) == (5 + 15) / 2


def test_tasks_may_arrive_together():
    arrival = np.array([0, 0, 2])
    assert lifelong.backward_transfer(HISTORY, arrival) == (-5 + 17) / 2
    assert lifelong.forward_transfer(HISTORY, arrival, np.zeros(3)) == 60


def test_one_stage_has_no_transfer():
    assert lifelong.forgetting(HISTORY[:1], np.zeros(3, int)) is None
