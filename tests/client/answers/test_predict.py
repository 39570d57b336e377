import shutil

import h5py
import numpy as np
import pytest

import fedslide
from fedslide import InputError
from fedslide.common.model import Model
from fedslide.common.release.abstention import Thresholds
from fedslide.common.tasks.task import built_in_tasks
from fedslide.simulations.synthetic.cohorts import Shape, generate_cohort
from helpers import LUNG, read_csv, run_command, write_csv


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
    assert answer.status == "unfamiliar" and "more like nsclc/LUAD" in answer.reason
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
    assert statuses.pop("007") in ("ok", "uncertain")
    assert statuses == {"nan": "failed", "narrow": "failed", "blank": "empty", "single": "failed"}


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


def test_another_organ_is_unfamiliar_and_known_ones_are_not(model_file, tmp_path):
    shape = Shape(sites=("North", "South"), patients=20, regions=(4, 10), width=32)
    generate_cohort(tmp_path, [built_in_tasks()["brca"], LUNG], shape)
    answers = fedslide.predict(model_file, tmp_path / "features")
    unfamiliar = np.array([answer.status == "unfamiliar" for answer in answers])
    assert unfamiliar[:80].mean() > 0.5 and unfamiliar[80:].mean() < 0.1
    assert all(answer.predicted_label and answer.probability for answer in answers)


def test_noise_is_unfamiliar_though_its_mean_is_ordinary(model_file, cohort, tmp_path):
    with h5py.File(cohort / "features" / "synthetic-000000.h5") as file:
        usual = file["features"][()].mean(0)
    write_bag(tmp_path / "noise.h5", usual + 3 * np.random.default_rng(0).normal(size=(400, 32)))
    assert fedslide.predict(model_file, tmp_path)[0].status == "unfamiliar"


def test_the_models_threshold_decides_what_is_uncertain(model_file, cohort, tmp_path):
    Model.load(model_file).replace(thresholds=Thresholds(least_probability=0.9, greatest_distance=9)).save(
        tmp_path / "m"
    )
    answers = fedslide.predict(tmp_path / "m", cohort / "features")
    assert {(answer.status, answer.probability >= 0.9) for answer in answers} == {("ok", True), ("uncertain", False)}


def test_an_answer_for_each_patient(model_file, cohort, tmp_path):
    answers = fedslide.predict(model_file, cohort / "features")
    sure = {label: [a for a in answers if (a.status, a.predicted_label) == ("ok", label)] for label in ("LUAD", "LUSC")}
    patients = {"=Ann": sure["LUAD"][:2], "Bob": [sure["LUAD"][2], sure["LUSC"][0]], "Cy": sure["LUSC"][1:2]}
    rows = [{"FILENAME": f"{a.slide_id}.svs", "PATIENT": name} for name, own in patients.items() for a in own]
    write_bag(tmp_path / "odd.h5", np.ones(32))
    bags = [tmp_path / "odd.h5", *(cohort / "features" / row["FILENAME"].replace("svs", "h5") for row in rows)]
    write_csv(tmp_path / "slides.csv", rows)
    with pytest.raises(InputError, match="no patient_id for slide 'odd'"):
        fedslide.predict(model_file, bags, tmp_path, patients=tmp_path / "slides.csv")
    write_csv(tmp_path / "slides.csv", [*rows, {"FILENAME": "odd", "PATIENT": "CY"}])
    fedslide.predict(model_file, bags, tmp_path, patients=tmp_path / "slides.csv")
    cy, ann, bob = read_csv(tmp_path / "patient-predictions.csv")
    assert (ann["patient_id"], ann["status"], bob["status"], cy["status"]) == ("'=Ann", "ok", "uncertain", "ok")
    assert float(ann["probability"]) == pytest.approx(np.mean([a.probability for a in patients["=Ann"]]), abs=1e-5)
    assert float(cy["probability"]) == pytest.approx(patients["Cy"][0].probability, abs=1e-5)
