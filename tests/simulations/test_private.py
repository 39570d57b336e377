"""Simulations under noise."""

import json

import pytest

import fedslide
from fedslide import InputError
from fedslide.common.model import Model
from helpers import read_csv


def test_a_private_simulation_scores_home_models_and_stays_within_the_budget(cohort, tmp_path):
    fedslide.simulate("auto", tmp_path, data=cohort, methods="statistics", epsilon=4, folds=[0], figures=False)
    found = json.loads((tmp_path / "results.json").read_text())["methods"]["statistics"]
    assert found["epsilon"] == 4 and found["home"] and 1 < found["folds"][0]["epsilon_spent"] <= 4
    assert all(row["home_label"] for row in read_csv(tmp_path / "predictions.csv"))
    assert Model.load(tmp_path / "models" / "statistics-fold0.safetensors").privacy.epsilon == 4


def test_a_method_that_bounds_no_patient_is_refused(cohort, tmp_path):
    with pytest.raises(InputError, match="adafgrad"):
        fedslide.simulate("auto", tmp_path, data=cohort, methods="adafgrad", epsilon=8, folds=[0], figures=False)
