"""Tables and bags as people and other tools really leave them."""

import json
import shutil
import unicodedata

import h5py
import numpy as np
import openpyxl
import pytest

import fedslide
from fedslide import InputError
from fedslide.client.answers.geometry import read_geometry
from fedslide.client.cohorts.bag_files import count_regions, read_bag
from fedslide.client.cohorts.checking import check_bags
from fedslide.client.cohorts.cohort import Cohort
from fedslide.client.cohorts.labels import infer_tasks
from fedslide.client.cohorts.slide import patients_of
from fedslide.common.tasks.task import Subtype, Task
from helpers import read_csv, run_command, write_csv


def rows_of(number):
    return np.random.default_rng(number).normal(size=(6, 16)) + 2 * np.eye(16)[number % 2]


def write_bag(path, rows, root=(), features=(), coords=None):
    with h5py.File(path, "w") as file:
        file["features"] = rows
        file.attrs.update(root)
        file["features"].attrs.update(features)
        if coords is not None:
            file["coords"] = 256 * np.stack(np.divmod(np.arange(6), 3), 1)
            file["coords"].attrs.update(coords)


def make(folder, bag=lambda path, n: write_bag(path, rows_of(n)), **columns):
    """Thirty slides. Each column is a function of the slide's number."""
    columns = {"slide_id": "s{}".format, "label": lambda n: "AB"[n % 2]} | columns
    (folder / "features").mkdir(parents=True)
    for number in range(30):
        bag(folder / "features" / f"s{number}.h5", number)
    write_csv(folder / "labels.csv", [{name: cell(n) for name, cell in columns.items()} for n in range(30)])
    return folder


def checked(folder):
    cohort = Cohort(folder)
    return check_bags(cohort.with_files(cohort.slides()))


def trident(encoder="uni_v1", magnification=20, size=256):
    stated = {"target_magnification": magnification, "patch_size": size}
    return lambda path, n: write_bag(path, rows_of(n), features={"encoder": encoder}, coords=stated)


def stamp(**root):
    return lambda path, n: write_bag(path, rows_of(n)[0] if "encoder" in root else rows_of(n), root)


UNLIKE = {
    "10x where 20x": (trident(), trident(magnification=10)),
    "tile size 512 where 256": (trident(), trident(size=512)),
    "STAMP conch where TRIDENT uni_v1": (trident(), stamp(extractor="conch")),
    "STAMP prism where STAMP titan": (stamp(encoder="titan"), stamp(encoder="prism")),
    "8.75x where 20x": (trident(), stamp(extractor="uni", tile_size_px=224, tile_size_um=256.0)),
    "for whole slides where for tiles": (trident(), lambda path, n: write_bag(path, rows_of(n)[0])),
    "17.5x where 8.75x": (stamp(extractor="uni", tile_size_um=256.0), stamp(extractor="uni", tile_size_um=128.0)),
    "STAMP UNI where STAMP phikon": (stamp(extractor="owkin/phikon"), stamp(extractor="MahmoodLab/UNI")),
    "rows for whole slides": (trident(), lambda path, n: write_bag(path, rows_of(n)[:1], coords={})),
}


@pytest.mark.parametrize("complaint", UNLIKE)
def test_features_that_cannot_be_compared_are_not_mixed(tmp_path, complaint):
    usual, odd = UNLIKE[complaint]
    mixed = make(tmp_path / "mixed", lambda path, n: (usual if n < 28 else odd)(path, n))
    with pytest.raises(InputError, match=f"s28.h5 has .*{complaint}"):
        checked(mixed)
    fedslide.simulate(
        "auto", tmp_path, data=make(tmp_path / "clean", usual), methods="simpleshot", folds=[0], figures=False
    )
    answers = fedslide.predict(tmp_path / "models" / "simpleshot-fold0.safetensors", mixed / "features")
    assert {answer.slide_id for answer in answers if complaint in answer.reason} == {"s28", "s29"}


def test_two_tools_names_for_one_encoder_may_mix(tmp_path):
    assert checked(make(tmp_path, lambda path, n: (trident() if n % 3 else stamp(extractor="mahmood-uni"))(path, n)))


def test_a_cohort_of_one_row_bags_is_of_slide_embeddings(tmp_path):
    assert checked(make(tmp_path, lambda path, n: write_bag(path, rows_of(n)[:1]))).rows == "for whole slides"


def test_a_leading_axis_of_one_is_an_ordinary_bag(tmp_path):
    for name, rows in (("flat", rows_of(0)), ("batched", rows_of(0)[None])):
        write_bag(tmp_path / f"{name}.h5", rows, coords={})
    flat, batched = (read_bag(tmp_path / f"{name}.h5") for name in ("flat", "batched"))
    assert flat.digest == batched.digest and flat.spec == batched.spec and count_regions(tmp_path / "batched.h5") == 6
    assert len(read_geometry(tmp_path / "batched.h5").corners) == 6


@pytest.mark.parametrize("mode", ["r", "r+"])
def test_a_bag_that_a_notebook_has_open_is_read(tmp_path, mode):
    write_bag(tmp_path / "a.h5", rows_of(0), coords={})
    with h5py.File(tmp_path / "a.h5", mode):
        assert len(read_bag(tmp_path / "a.h5").bag) == len(read_geometry(tmp_path / "a.h5").corners) == 6


def test_one_bag_under_two_patients_is_refused(tmp_path):
    with pytest.raises(InputError, match="'s29' has the same features as 's3'"):
        checked(make(tmp_path, lambda path, n: write_bag(path, rows_of(3 if n == 29 else n))))


MARKS = ("", "NA", "n/a", "#N/A", "NaN", "NULL", "None", "'--", "[Not Evaluated]", "Unknown")


def test_rows_without_a_label_are_left_out_and_counted(tmp_path):
    make(tmp_path, label=lambda n: "AB"[n % 2] if n < 20 else MARKS[n - 20])
    done = run_command(
        "simulate",
        "auto",
        "--data",
        tmp_path,
        "--out",
        tmp_path,
        "--method",
        "simpleshot",
        "--folds",
        0,
        "--no-figures",
    )
    results = json.loads((tmp_path / "results.json").read_text())
    assert done.returncode == 0 and "Left out 10 rows" in done.stderr
    assert (results["tasks"], results["slides"], results["unlabelled"]) == ({"task": ["A", "B"]}, 20, 10)


@pytest.mark.parametrize("labels", [("+", "-"), ("2+", "-"), ("None", "mild"), ("None", "Focal"), ("NA", "B")])
def test_a_mark_can_be_a_class(tmp_path, labels):
    declared = [Task(name="t", classes={"NA": Subtype()})]
    assert len(Cohort(make(tmp_path, label=lambda n: labels[n % 2])).slides(tasks=declared)) == 30


@pytest.mark.parametrize(
    "labels", [("0", "1", "0.0", "1.00"), ("A", "B", "A\u200b", "\ufeffB\u00ad"), ("A b", "C", "A\u00a0b", "\u202aC")]
)
def test_two_spellings_are_one_class(tmp_path, labels):
    (task,) = infer_tasks(Cohort(make(tmp_path, label=lambda n: labels[n % 2 + 2 * (n > 20)])).slides())
    assert tuple(task.classes) == labels[:2]


def test_the_case_of_labels_changes_no_answer(tmp_path):
    found = []
    for name, labels in (("upper", ("basal", "HER2")), ("lower", ("BASAL", "her2"))):
        data = make(tmp_path / name, label=lambda n, labels=labels: labels[n % 2])
        fedslide.simulate("auto", data, data=data, methods="statistics", folds=[0], figures=False)
        found.append([(row["slide_id"], float(row["probability"])) for row in read_csv(data / "predictions.csv")])
    assert dict(found[0]) == pytest.approx(dict(found[1]), abs=1e-4)


def test_a_workbooks_errors_and_hidden_sheets(tmp_path):
    book = openpyxl.Workbook()
    for sheet, label in ((book.active, "stale"), (book.create_sheet("now"), "A")):
        for row in (("slide_id", "label", "note"), (100.0, label, "#DIV/0!"), ("s2", "#N/A", None)):
            sheet.append(row)
    book.save(tmp_path / "labels.xlsx")
    with pytest.raises(InputError, match="'Sheet' and 'now'"):
        Cohort(tmp_path)
    book["Sheet"].sheet_state, book.active = "hidden", 1
    book.save(tmp_path / "labels.xlsx")
    assert [(slide.slide_id, slide.label) for slide in Cohort(tmp_path).slides()] == [("100", "A")]


@pytest.mark.parametrize("header", ["PatientID", "case_submitter_id", "cases.submitter_id", "Subject ID", "MRN"])
def test_usual_names_of_the_patient_column(tmp_path, header):
    assert len(patients_of(Cohort(make(tmp_path, **{header: lambda n: f"p{n % 14}"})).slides())) == 14


@pytest.mark.parametrize("header", ["Patienten-Nr", "kod", "PatNr", "study_id"])
def test_a_column_that_looks_like_patients_is_named(tmp_path, header):
    with pytest.raises(InputError, match="looks like one"):
        Cohort(make(tmp_path, **{header: lambda n: f"x{n % 14}"})).slides()


def test_other_columns_are_not_taken_for_patients(tmp_path):
    assert Cohort(
        make(tmp_path, patient_age=lambda n: 50 + n % 14, block=lambda n: n % 13, sex=lambda n: n % 2)
    ).slides()


def test_a_spreadsheets_spellings_of_a_number_are_one_patient(tmp_path):
    spellings = "{}", "{}.0", "00{}"
    assert (
        len(patients_of(Cohort(make(tmp_path, patient_id=lambda n: spellings[n // 10].format(100 + n % 10))).slides()))
        == 10
    )


@pytest.mark.parametrize("mark", ["NA", "#N/A", "none", "'--"])
def test_a_mark_is_no_patient(tmp_path, mark):
    with pytest.raises(InputError, match=r"row 31: patient_id is .* missing value"):
        Cohort(make(tmp_path, patient_id=lambda n: mark if n == 29 else n)).slides()


def test_file_names_in_another_form_or_with_ome(tmp_path):
    make(tmp_path, slide_id=lambda n: ("Zoë", "x", "y.ome.tif")[n] if n < 3 else f"s{n}")
    for number, name in enumerate((unicodedata.normalize("NFD", "Zoë"), "x.ome", "y")):
        (tmp_path / "features" / f"s{number}.h5").rename(tmp_path / "features" / f"{name}.h5")
    assert checked(tmp_path)


def test_evaluate_leaves_out_the_patients_that_a_simulated_model_learned_from(tmp_path):
    data = make(tmp_path / "data", patient_id="p{}".format)
    fedslide.simulate("auto", tmp_path, data=data, methods="simpleshot", folds=[0], figures=False)
    model, tested = tmp_path / "models" / "simpleshot-fold0.safetensors", read_csv(tmp_path / "predictions.csv")
    renamed = make(tmp_path / "renamed", patient_id="q{}".format)
    other_bags = make(tmp_path / "other", lambda path, n: write_bag(path, rows_of(n + 100)), patient_id="P{}".format)
    for cohort in (data, renamed, other_bags):
        assert fedslide.evaluate(model, cohort, tmp_path / "scores").overall.slides == len(tested) == 6
    assert not fedslide.evaluate(shutil.copy(model, tmp_path), data, tmp_path / "scores").left_out


def test_geojson_is_placed_within_the_slides_bounds(tmp_path):
    data = make(tmp_path, lambda path, n: write_bag(path, rows_of(n), {"slide_origin": (-100, -50)}, coords={}))
    fedslide.simulate("auto", tmp_path, data=data, methods="simpleshot", folds=[0], figures=False)
    fedslide.predict(tmp_path / "models" / "simpleshot-fold0.safetensors", data / "features" / "s0.h5", tmp_path)
    first = json.loads((tmp_path / "heatmaps" / "s0" / "regions.geojson").read_text())["features"][0]
    assert first["geometry"]["coordinates"][0][0] == [100, 50]


def test_a_none_that_may_be_a_class_is_asked_about(tmp_path):
    with pytest.raises(InputError, match="'None', which may be a class"):
        Cohort(make(tmp_path, label=lambda n: ("Tumour", "Normal", "None")[n % 3])).slides()


def test_cases_are_not_taken_for_patients_beside_a_column_that_joins_them(tmp_path):
    with pytest.raises(InputError, match="one person"):
        Cohort(make(tmp_path, case_id="c{}".format, Patient_MRN=lambda n: f"m{n % 14}")).slides()


def test_bare_embeddings_among_patch_bags_are_refused(tmp_path):
    with pytest.raises(InputError, match=r"s28\.h5 has one row"):
        checked(make(tmp_path, lambda path, n: write_bag(path, rows_of(n)[: 6 if n < 28 else 1])))
