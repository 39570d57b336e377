import numpy as np
import pytest
from scipy.special import log_softmax
from sklearn.metrics import accuracy_score, balanced_accuracy_score, roc_auc_score

import fedslide
from fedslide import InputError
from fedslide.client.evaluation.measures import Cases, measure
from fedslide.common.questions.classes import ClassQuestion
from fedslide.common.questions.scores import accuracy_by_coverage, calibration_error
from helpers import LUNG, read_csv, run_command, write_csv

QUESTION = ClassQuestion.of(LUNG)


def cases(slides=200, copies=1):
    rng = np.random.default_rng(0)
    truth = rng.integers(2, size=slides)
    second = (truth + rng.normal(size=slides)).round(1)
    same, ok = np.full(slides, "one"), np.full(slides, "ok")
    fields = (
        np.arange(slides),
        same,
        same,
        truth,
        ok,
        log_softmax(np.stack([0.55 - second, second - 0.55], 1), 1),
    )
    return Cases(*(field.repeat(copies, 0) for field in fields))


def test_weighted_scores_are_scikit_learns():
    found, weights = cases(), np.random.default_rng(1).integers(3, size=(1, 200)).astype(float)
    expected = [
        100 * score(found.truth, found.answer, sample_weight=weights[0])
        for score in (accuracy_score, balanced_accuracy_score)
    ]
    expected.append(roc_auc_score(found.truth, found.log_probabilities[:, 1], sample_weight=weights[0]))
    assert [
        values[0] for values in QUESTION.scores(found.log_probabilities, found.truth, weights).values()
    ] == pytest.approx(expected)


def test_intervals_count_patients_not_slides():
    once, often = measure(cases(), QUESTION, 0), measure(cases(copies=5), QUESTION, 0)
    share = once.acc.value / 100
    assert np.ptp(once.acc.interval) == pytest.approx(100 * 2 * 1.96 * (share * (1 - share) / 200) ** 0.5, rel=0.15)
    assert (often.slides, often.patients, often.acc.interval) == (1000, 200, pytest.approx(once.acc.interval))


def test_calibration_by_hand():
    sureness, right = np.array([0.95, 0.95, 0.65, 0.55]), np.array([True, False, True, False])
    assert calibration_error(sureness, right) == pytest.approx((2 * 0.45 + 0.35 + 0.55) / 4)
    assert accuracy_by_coverage(sureness, right) == pytest.approx([50, 50, 200 / 3, 50])


def test_the_command(model_file, own_cohort, tmp_path):
    rows = [{**row, "site": "<b>East"} if row["site"] == "West" else row for row in read_csv(own_cohort / "labels.csv")]
    write_csv(own_cohort / "labels.csv", rows)
    (own_cohort / "features" / "synthetic-000003.h5").write_text("damaged")
    done = run_command("evaluate", model_file, "--data", own_cohort, "--out", tmp_path)
    assert done.returncode == 1 and "Left out synthetic-000003" in done.stderr
    scores = {row["Group"]: row for row in read_csv(tmp_path / "scores.csv")}
    assert list(scores) == ["all", "task nsclc", "task rcc", "site <b>East", "site North", "site South"]
    kidney = [
        row["label"] == row["predicted_label"] for row in read_csv(tmp_path / "predictions.csv") if row["task"] == "rcc"
    ]
    low, value, high = (float(scores["task rcc"][f"ACC{part}"]) for part in (", low", "", ", high"))
    assert low < value == pytest.approx(100 * np.mean(kidney), abs=1e-3) and value < high
    assert sum(int(row["slides"]) for row in read_csv(tmp_path / "confusion.csv") if row["group"] == "all") == 299
    page = (tmp_path / "evaluation.html").read_text()
    assert "<b>East" not in page and page.count("data:image/svg") == 6


def test_an_unknown_label_is_refused(model_file, own_cohort, tmp_path):
    write_csv(own_cohort / "labels.csv", [{**read_csv(own_cohort / "labels.csv")[0], "label": "LUADD"}])
    with pytest.raises(InputError, match="Did you mean 'LUAD'"):
        fedslide.evaluate(model_file, own_cohort, tmp_path)
