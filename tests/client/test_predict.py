import shutil

import h5py
import numpy as np
import pytest

import fedslide
from fedslide import InputError
from helpers import read_csv, run_command


def write_bag(path, features):
    with h5py.File(path, "w") as file:
        file["features"] = features


def test_predictions_are_probabilities_and_mostly_right(model_file, cohort, tmp_path):
    fedslide.predict(model_file, cohort / "features", tmp_path)
    truth = {row["slide_id"]: row["label"] for row in read_csv(cohort / "labels.csv")}
    rows = read_csv(tmp_path / "predictions.csv")
    assert len(rows) == len(truth)
    assert np.mean([row["predicted_label"] == truth[row["slide_id"]] for row in rows]) > 0.8
    classes = [column for column in rows[0] if "/" in column]
    assert len(classes) == 5
    for row in rows:
        assert sum(float(row[column]) for column in classes) == pytest.approx(1, abs=1e-4)
        assert row["probability"] == row[f"{row['predicted_task']}/{row['predicted_label']}"]


def test_a_task_limits_the_answer_without_inflating_it(model_file, cohort):
    lung = cohort / "features" / "synthetic-000000.h5"
    (answer,) = fedslide.predict(model_file, lung, task="kidney")
    assert answer.predicted_task == "rcc"
    assert answer.probability < 0.3
    with pytest.raises(InputError, match="no task 'brca'"):
        fedslide.predict(model_file, lung, task="brca")


def test_a_bad_bag_does_not_stop_the_rest(model_file, cohort, tmp_path):
    shutil.copy(cohort / "features" / "synthetic-000000.h5", tmp_path / "007.H5")
    write_bag(tmp_path / "nan.h5", np.full((2, 32), np.nan))
    write_bag(tmp_path / "narrow.h5", np.ones((2, 31)))
    write_bag(tmp_path / "blank.h5", np.ones((0, 32)))
    write_bag(tmp_path / "single.h5", np.ones(32))
    done = run_command("predict", model_file, tmp_path, "--out", tmp_path / "out")
    assert done.returncode == 1
    statuses = {row["slide_id"]: row["status"] for row in read_csv(tmp_path / "out" / "predictions.csv")}
    assert statuses == {"007": "ok", "nan": "failed", "narrow": "failed", "blank": "empty", "single": "ok"}


def test_features_of_another_kind_are_refused(model_file, tmp_path):
    write_bag(tmp_path / "a.h5", np.ones((2, 768)))
    with pytest.raises(InputError, match="width 768 where 32 is expected"):
        fedslide.predict(model_file, tmp_path)


def test_two_files_with_one_id_are_refused(model_file, tmp_path):
    (tmp_path / "more").mkdir()
    for path in (tmp_path / "a.h5", tmp_path / "more" / "a.h5"):
        write_bag(path, np.ones((2, 32)))
    with pytest.raises(InputError, match="same slide id"):
        fedslide.predict(model_file, tmp_path)
