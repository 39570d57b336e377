import h5py
import numpy as np
import pandas as pd
import pytest

import fedslide
from fedslide import InputError
from fedslide.client.cohorts.bag_files import read_bag
from fedslide.client.cohorts.cache import Cache
from fedslide.client.cohorts.cohort import Cohort
from fedslide.client.cohorts.labels import infer_tasks, resolve_labels
from fedslide.common.runtime import limits
from helpers import KIDNEY, LUNG, load_cohort, read_csv, write_csv

CLEAN = "slide_id,patient_id,label\n007,P1,LUAD\n7,P2,LUSC\n1e5,P3,LUAD\nNA,P4,LUSC\na.1,P5,LUAD\n"


def rows_of(folder, text=None):
    if text is not None:
        (folder / "labels.csv").write_bytes(text.encode())
    return [(s.slide_id, s.patient, s.task, s.label) for s in resolve_labels(Cohort(folder).slides(), [LUNG, KIDNEY])]


@pytest.mark.parametrize(
    "text",
    [
        "\ufeff" + CLEAN.replace("\n", "\r\n"),
        CLEAN.replace(",", ";"),
        CLEAN.replace(",", "\t"),
        CLEAN.replace(",", " , "),
        "Lung cohort, 2026\n\n" + CLEAN + ",,\n\n",
        CLEAN.replace("slide_id,patient_id,label", "Slide ID,case_id,LABEL").replace("LUAD", "luad"),
        CLEAN.replace("LUSC", "Lung squamous cell carcinoma").replace("007", "007.svs").replace("a.1", "a.1.h5"),
    ],
)
def test_a_table_as_people_save_it(tmp_path, text):
    expected = rows_of(tmp_path, CLEAN)
    assert [row[0] for row in expected] == ["007", "7", "1e5", "NA", "a.1"]
    assert rows_of(tmp_path, text) == expected


def test_an_excel_table(tmp_path):
    expected = rows_of(tmp_path, CLEAN)
    pd.read_csv(tmp_path / "labels.csv", dtype=str, keep_default_na=False).to_excel(
        tmp_path / "labels.xlsx", startrow=2
    )
    with pytest.raises(InputError, match="both"):
        rows_of(tmp_path)
    (tmp_path / "labels.csv").unlink()
    assert rows_of(tmp_path) == expected


@pytest.mark.parametrize(
    ("text", "complaint"),
    [
        ("id,diagnosis\na,LUAD\n", "no header row"),
        ("PATIENT,FILENAME,isMSIH\np,a,yes\n", "It has PATIENT, FILENAME, isMSIH. Rename one to label"),
        ("slide_id,patient_id,label\na,1.23457E+11,LUAD\n", "a spreadsheet has rounded"),
        ("slide_id,label\n", "no rows"),
        ("slide_id,label,Label\na,LUAD,LUSC\n", "two columns are called label"),
        ("slide_id,label\na,LUAD\nb,carcinoma, NOS\n", "row 3: the cells do not line up"),
        ('slide_id,label\na,"LUAD\nb,LUSC\n', "row 2: the cells do not line up"),
        ("slide_id,patient_id,label\na,,LUAD\n", "row 2: patient_id is empty"),
        ("slide_id,task,label\na,nslc,LUAD\n", "row 2: unknown task 'nslc'. Did you mean 'nsclc'"),
    ],
)
def test_an_unclear_table_is_refused(tmp_path, text, complaint):
    with pytest.raises(InputError, match=complaint):
        rows_of(tmp_path, text)


@pytest.mark.parametrize(
    ("file", "written"), [("007", "7"), ("7", "7.0"), ("123456789012", "1.23457E+11"), ("Ab", "AB")]
)
def test_an_id_that_a_spreadsheet_has_changed_is_explained(tmp_path, file, written):
    (tmp_path / "features").mkdir()
    (tmp_path / "features" / f"{file}.h5").touch()
    (tmp_path / "labels.csv").write_text(f"slide_id,label\n{written},LUAD\n")
    with pytest.raises(InputError, match=f"there is {file}.h5. A spreadsheet"):
        Cohort(tmp_path).with_files(Cohort(tmp_path).slides())


def test_tasks_are_inferred_whatever_the_letter_case(tmp_path):
    (tmp_path / "labels.csv").write_text("slide_id,task,label\na,Skin,benign\nb,skin,Benign\nc,skin,Benign\nd,gut,x\n")
    assert [(t.name, list(t.classes)) for t in infer_tasks(Cohort(tmp_path).slides())] == [
        ("skin", ["Benign"]),
        ("gut", ["x"]),
    ]


def rewrite_bag(cohort, rows, **datasets):
    with h5py.File(cohort / "features" / f"{rows[3]['slide_id']}.h5", "w") as file:
        file.update(datasets)


def split_patient(_, rows):
    for index, row in enumerate(rows):
        row["fold"] = index % 5
    rows[3]["patient_id"] = rows[0]["patient_id"]


FAULTS = {
    "has no bag. Add": lambda cohort, rows: (cohort / "features" / f"{rows[3]['slide_id']}.h5").unlink(),
    "NaN or infinite": lambda cohort, rows: rewrite_bag(cohort, rows, features=np.full((3, 32), np.nan)),
    "width 31 where 32": lambda cohort, rows: rewrite_bag(cohort, rows, features=np.ones((3, 31))),
    "no regions": lambda cohort, rows: rewrite_bag(cohort, rows, features=np.ones((0, 32))),
    "no dataset called features": lambda cohort, rows: rewrite_bag(cohort, rows, other=np.ones((3, 32))),
    "patch_features has shape": lambda c, r: rewrite_bag(
        c, r, features=np.ones((3, 32)), patch_features=np.ones((3, 5, 32))
    ),
    "not a readable": lambda cohort, rows: (cohort / "features" / f"{rows[3]['slide_id']}.h5").write_text("junk"),
    "unknown label 'LUDA'. Did you mean 'LUAD'": lambda _, rows: rows[3].update(label="LUDA"),
    "duplicate slide_id": lambda _, rows: rows[3].update(slide_id=rows[0]["slide_id"]),
    "in fold 3 here and in fold 0 in row 2": split_patient,
}


@pytest.mark.parametrize("complaint", FAULTS)
def test_bad_input_is_refused_before_anything_is_written(own_cohort, tmp_path, complaint):
    rows = read_csv(own_cohort / "labels.csv")
    FAULTS[complaint](own_cohort, rows)
    write_csv(own_cohort / "labels.csv", rows)
    with pytest.raises(InputError, match=complaint) as refusal:
        fedslide.simulate("tcga6", tmp_path / "out", data=own_cohort)
    assert str(refusal.value).startswith(f"{own_cohort / 'labels.csv'}, row 5: ")
    assert not (tmp_path / "out").exists()


def test_links_are_followed_and_unlisted_bags_ignored(cohort, tmp_path):
    (tmp_path / "features").symlink_to(cohort / "features")
    write_csv(tmp_path / "labels.csv", read_csv(cohort / "labels.csv")[:4])
    slides, spec = load_cohort(tmp_path)
    assert (len(slides), spec.width) == (4, 32)


def test_the_cache_stays_within_its_budget(tmp_path):
    cache = Cache(megabytes=1)
    for number in range(6):
        with h5py.File(tmp_path / f"{number}.h5", "w") as file:
            file["features"] = np.ones((100 if number < 5 else 1000, 1000), np.float32)
        assert cache.bag(str(tmp_path / f"{number}.h5")).regions.shape[1] == 1000
        assert 0 < cache.bytes_held <= 1 << 20


@pytest.mark.parametrize("shape", [(limits.BAG_ROWS + 1, 8), (5, limits.FEATURE_WIDTH + 1), (900_000, 2000)])
def test_a_bag_over_the_limits_is_refused_unread(tmp_path, shape):
    with h5py.File(tmp_path / "huge.h5", "w") as file:
        file.create_dataset("features", shape, np.float32, chunks=True)
    with pytest.raises(InputError, match="over the limits on a bag"):
        read_bag(tmp_path / "huge.h5")


@pytest.mark.parametrize(
    ("limit", "complaint"), [("TABLE_BYTES", "MB for a table"), ("TABLE_ROWS", "3 rows"), ("CLASSES", "5 classes")]
)
def test_a_table_over_a_limit_is_refused(cohort, tmp_path, monkeypatch, limit, complaint):
    monkeypatch.setattr(limits, limit, 3)
    with pytest.raises(InputError, match=complaint):
        fedslide.simulate("auto", tmp_path, data=cohort)


def test_a_column_can_be_named_as_its_table_spells_it(tmp_path):
    (tmp_path / "labels.csv").write_text("slide_id,label,Centre\na,x,North\n")
    assert Cohort(tmp_path).column("centre", "site") == "site"
