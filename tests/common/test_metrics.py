import numpy as np
import pytest
from sklearn.metrics import roc_auc_score

from fedslide.common import metrics

# Rows are stages and columns tasks. Entries above the diagonal are scores before a task arrived.
HISTORY = np.array([[80.0, 55, 40], [90, 70, 60], [75, 72, 95]])
ARRIVAL = np.arange(3)


def test_accuracy_and_balanced_accuracy_by_hand():
    truth, predicted = np.array([0, 0, 0, 2]), np.array([0, 0, 0, 1])
    assert metrics.accuracy(predicted, truth) == 75
    assert metrics.balanced_accuracy(predicted, truth) == 50


def test_auc_by_hand():
    # Of four pairs, two are won, one is tied and one is lost.
    assert metrics.auc(np.array([0.9, 0.4, 0.4, 0.6]), np.array([True, True, False, False])) == 2.5 / 4
    assert metrics.auc(np.array([0.1, 0.2]), np.array([True, True])) is None


def test_auc_agrees_with_scikit_learn():
    rng = np.random.default_rng(0)
    scores, positive = rng.integers(10, size=200).astype(float), rng.random(200) < 0.3
    assert metrics.auc(scores, positive) == pytest.approx(roc_auc_score(positive, scores))


def test_lifelong_metrics_by_hand():
    assert metrics.running_mean(HISTORY, ARRIVAL) == pytest.approx((80 + 160 / 2 + 242 / 3) / 3)
    assert metrics.backward_transfer(HISTORY, ARRIVAL) == (-5 + 2) / 2
    assert metrics.forgetting(HISTORY, ARRIVAL) == (15 + 0) / 2
    assert metrics.forward_transfer(HISTORY, ARRIVAL, np.array([1.0, 50, 45])) == (5 + 15) / 2


def test_tasks_may_arrive_together():
    arrival = np.array([0, 0, 2])
    assert metrics.backward_transfer(HISTORY, arrival) == (-5 + 17) / 2
    assert metrics.forward_transfer(HISTORY, arrival, np.zeros(3)) == 60


def test_one_stage_has_no_transfer():
    assert metrics.forgetting(HISTORY[:1], np.zeros(3, int)) is None
