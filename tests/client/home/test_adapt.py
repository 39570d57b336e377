import socket

import h5py
import numpy as np
import pytest
from pydantic import ValidationError

import fedslide
from fedslide import InputError
from fedslide.common.exchange import messages
from fedslide.common.model import Model
from fedslide.common.settings import Settings
from fedslide.simulations.synthetic.cohorts import Shape, generate_cohort
from helpers import KIDNEY, LUNG, new_federation, read_csv, run_command, teach, write_csv


@pytest.fixture(scope="module")
def release(slides_and_spec, tmp_path_factory):
    path = tmp_path_factory.mktemp("release") / "model.safetensors"
    teach(new_federation(rounds=4), *slides_and_spec).save(path)
    return path


@pytest.fixture
def hospital(tmp_path):
    """A new site whose stain shifts every region."""
    folder = generate_cohort(
        tmp_path / "hospital", [LUNG, KIDNEY], Shape(["East"], patients=40, regions=(3, 9), width=32)
    )
    for path in (folder / "features").iterdir():
        with h5py.File(path, "r+") as file:
            file["features"][...] += 1.2 * np.random.default_rng(1).standard_normal(32)
    return folder


def split_shots(hospital, labels):
    rows = read_csv(hospital / "labels.csv")
    write_csv(hospital / "labels.csv", [row for n, row in enumerate(rows) if n % 40 < 5 and row["label"] in labels])
    return [row for n, row in enumerate(rows) if n % 40 >= 5]


def accuracy(model, hospital, rows):
    answers = fedslide.predict(model, [hospital / "features" / f"{row['slide_id']}.h5" for row in rows])
    return np.mean([answer.predicted_label == row["label"] for answer, row in zip(answers, rows, strict=True)])


def test_five_slides_a_class_help_with_no_network(release, hospital, tmp_path, monkeypatch):
    monkeypatch.setattr(socket.socket, "connect", None)
    test = split_shots(hospital, [*LUNG.classes, *KIDNEY.classes])
    fedslide.adapt(release, hospital, tmp_path / "local")
    assert accuracy(tmp_path / "local", hospital, test) > accuracy(release, hospital, test) + 0.05


def test_classes_without_slides_keep_working(release, hospital, tmp_path):
    others = [row for row in split_shots(hospital, ["LUAD", "CCRCC"]) if row["label"] not in ("LUAD", "CCRCC")]
    assert run_command("adapt", release, "--data", hospital, "--out", tmp_path / "local").returncode == 0
    assert accuracy(tmp_path / "local", hospital, others) >= accuracy(release, hospital, others) - 0.05


@pytest.mark.parametrize("method", ["fedslide", "simpleshot", "statistics"])
def test_a_class_that_no_site_could_teach_is_learned(slides_and_spec, hospital, tmp_path, method):
    slides, spec = slides_and_spec
    teach(new_federation(method, rounds=4), [one for one in slides if one.label != "CHRCC"], spec).save(
        tmp_path / "model"
    )
    test = [row for row in split_shots(hospital, KIDNEY.classes) if row["label"] == "CHRCC"]
    fedslide.adapt(tmp_path / "model", hospital, tmp_path / "local")
    assert accuracy(tmp_path / "local", hospital, test) > 0.5


def test_an_adapted_model_is_local_and_is_never_sent(release, hospital, tmp_path):
    split_shots(hospital, ["LUAD"])
    with pytest.raises(InputError, match="not the release itself"):
        fedslide.adapt(release, hospital, release)
    fedslide.adapt(release, hospital, tmp_path / "local")
    model = Model.load(tmp_path / "local")
    assert model.local and not Model.load(release).local
    assert (tmp_path / "local").stat().st_mode & 0o077 == 0
    with pytest.raises(ValidationError, match="never sent"):
        messages.Release(model=model, settings=Settings(), seed=0)
    with pytest.raises(InputError, match="adapted already"):
        fedslide.adapt(tmp_path / "local", hospital, tmp_path / "again")


def test_an_adapted_model_is_sure_only_where_its_own_patients_bear_that_out(release, hospital, tmp_path):
    rows = read_csv(hospital / "labels.csv")
    test = [row for number, row in enumerate(rows) if number % 2]

    def sure_answers(taught):
        write_csv(hospital / "labels.csv", taught)
        fedslide.adapt(release, hospital, tmp_path / "local")
        answers = fedslide.predict(tmp_path / "local", [hospital / "features" / f"{r['slide_id']}.h5" for r in test])
        return [a.predicted_label == row["label"] for a, row in zip(answers, test, strict=True) if a.status == "ok"]

    assert not sure_answers(rows[::20])
    right = sure_answers(rows[::2])
    assert len(right) > len(test) / 4 and np.mean(right) > 0.9
    labels = np.random.default_rng(0).permutation(len(rows[::2]))
    assert not sure_answers(
        [
            row | {key: rows[2 * other][key] for key in ("task", "label")}
            for row, other in zip(rows[::2], labels, strict=True)
        ]
    )
