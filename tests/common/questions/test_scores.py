import numpy as np
import pytest
from sklearn.metrics import roc_auc_score

from fedslide.common.questions import scores as metrics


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
