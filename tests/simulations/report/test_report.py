import json
import re
from xml.etree import ElementTree

import numpy as np
import pytest
from scipy import stats

import fedslide
from fedslide.simulations.report.tables import paired_difference
from helpers import QUICK, read_csv, write_csv

LABEL, SITE = "<script>$x^$", "=SUM(A1)<b>"


@pytest.fixture(scope="module")
def out(cohort, tmp_path_factory):
    folder = tmp_path_factory.mktemp("report")
    (folder / "features").symlink_to(cohort / "features")
    renamed = {"LUAD": LABEL, "West": SITE}
    write_csv(
        folder / "labels.csv",
        [{k: renamed.get(v, v) for k, v in row.items()} for row in read_csv(cohort / "labels.csv")],
    )
    methods = ["fedslide", "fedslide+no-replay", "finetune"]
    fedslide.simulate("auto", folder, data=folder, methods=methods, folds=[0, 1], settings=QUICK, jobs=1)
    return folder


def test_a_paired_interval_is_the_t_interval_widened():
    ours, theirs = [80, 82, 85, 81], [79, 78, 84, 81]
    plain = stats.ttest_rel(ours, theirs).confidence_interval()
    assert paired_difference(ours, theirs, 0).interval == pytest.approx(tuple(plain))
    assert np.ptp(paired_difference(ours, theirs, 0.25).interval) == pytest.approx(2**0.5 * np.ptp(plain))


def test_the_tables_follow_from_the_results(out):
    methods = json.loads((out / "results.json").read_text())["methods"]
    accuracy = {name: method["metrics"]["acc"] for name, method in methods.items()}
    scores = {row["Method"]: row for row in read_csv(out / "tables" / "table1-scores.csv")}
    parts = [f"{part} of fedslide" for part in ("HIT head", "closed-form head", "home models")]
    assert list(scores) == ["fedslide", *parts, "finetune", "home models of finetune"]
    low, middle, high = (float(scores["finetune"][f"ACC less fedslide's{part}"]) for part in (", low", "", ", high"))
    assert low < middle == pytest.approx(accuracy["finetune"] - accuracy["fedslide"], abs=1e-3) and middle < high
    assert float(scores["finetune"]["ACC, SD"]) == pytest.approx(methods["finetune"]["spread"]["acc"], abs=1e-3)
    ablated = read_csv(out / "tables" / "table3-ablations.csv")[1]
    assert float(ablated["Change"]) == pytest.approx(accuracy["fedslide+no-replay"] - accuracy["fedslide"], abs=1e-3)
    sites = read_csv(out / "tables" / "by-site.csv")
    overall = np.average([float(row["finetune"]) for row in sites], weights=[int(row["Test slides"]) for row in sites])
    assert overall == pytest.approx(accuracy["finetune"], abs=0.01)


def test_the_page_is_self_contained_and_users_text_stays_text(out):
    page = (out / "report.html").read_text()
    assert [source[:19] for source in re.findall(r'(?:src|href)="([^"]*)"', page)] == ["data:image/svg+xml;"] * 5
    assert "<script>" not in page and "<b>" not in page and "=SUM(A1)&lt;b&gt;" in page
    assert "--method fedslide+no-replay" in page and str(out) not in page
    assert read_csv(out / "tables" / "by-site.csv")[0]["Site"] == f"'{SITE}"
    texts = {path.stem: "".join(ElementTree.parse(path).getroot().itertext()) for path in (out / "figures").iterdir()}
    assert all(LABEL in texts[name] for name in ("figure4-classes", "figure7-embeddings", "confusion"))
    assert "DBI" in texts["figure7-embeddings"]
