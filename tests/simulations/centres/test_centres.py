"""SCDA, its scenario and its experiments."""

import json
import shutil
from collections import Counter

import numpy as np
import pandas as pd
import pytest
import torch

import fedslide
from fedslide.client.cohorts.cache import Cache
from fedslide.client.training.step import SiteStep
from fedslide.common.model import Model
from fedslide.simulations.centres.experiments import study_centres
from fedslide.simulations.centres.measures import centre_detection, draw_shots
from fedslide.simulations.studies.study import Reading, at_one_site
from helpers import QUICK, head_scores, new_federation, read_csv, run_command, slide, teach, write_csv
from slides import blob_slide


def test_simpleshot_by_hand(slides_and_spec):
    slides, spec = slides_and_spec
    federation = new_federation("simpleshot")
    model, cache = teach(federation, slides, spec), Cache()
    pooled = {one: torch.nn.functional.normalize(cache.bag(one.path).regions.mean(0), dim=0) for one in slides}
    trained = [one for one in slides if not one.is_validation(0)]
    means = torch.stack([sum(pooled[one] for one in trained if one.class_name == name) for name in model.classes])
    expected = torch.cosine_similarity(torch.stack(list(pooled.values()))[:, None], means, dim=2)
    torch.testing.assert_close(head_scores(model, (cache.bag(one.path) for one in slides))["network"] / 10, expected)


@pytest.mark.parametrize("pooled", [True, False])
def test_every_step_holds_every_class_from_every_centre_that_has_it(slides_and_spec, monkeypatch, pooled):
    slides, spec = slides_and_spec
    slides = [one for one in slides if (one.site, one.label) not in {("West", "PRCC"), ("South", "CHRCC")}]
    steps, real_cells, drawn = [], SiteStep._real, SiteStep._drawn

    def note_real(step, chosen):
        steps.append({(one.centre or one.site, one.label) for one in (step._data.slides[index] for index in chosen)})
        return real_cells(step, chosen)

    def note_drawn(step, rows, expected):
        plan = step._data.plan
        assert not (pooled and rows)
        steps[-1] |= {(plan.population.sites[row], plan.classes[plan.population.labels[row]].label) for row in rows}
        return drawn(step, rows, expected)

    monkeypatch.setattr(SiteStep, "_real", note_real)
    monkeypatch.setattr(SiteStep, "_drawn", note_drawn)
    teach(new_federation("scda", rounds=2), at_one_site(slides) if pooled else slides, spec, ["rcc"])
    cells = {(one.site, one.label) for one in slides if one.task == "rcc"}
    assert len(cells) == 7 and len(steps) >= 40 and all(step == cells for step in steps)


def test_scda_keeps_an_earlier_task(cohort, tmp_path):
    results = fedslide.simulate("auto", tmp_path, data=cohort, methods="scda", folds=[0], figures=False)
    assert min(results.methods["scda"].folds[0].accuracy_by_stage[-1].values()) > 70


def test_the_published_skin_table_and_npy_bags(real_data, tmp_path):
    table = pd.read_excel(shutil.copy(real_data / "ai4skin-labels.xlsx", tmp_path))
    (tmp_path / "features").mkdir()
    rng = np.random.default_rng(0)
    for name, index in zip(table.WSI, table.GT, strict=True):
        np.save(tmp_path / "features" / f"{name}.npy", np.eye(8)[index] + 0.2 * rng.standard_normal((3, 8)))
    results = fedslide.simulate(
        "ai4skin", tmp_path / "out", data=tmp_path, methods="simpleshot", folds=[0], figures=False
    )
    assert (results.slides, results.patients, results.sites) == (626, 592, ("HCUV", "HUSC"))
    assert Counter(row["label"] for row in read_csv(tmp_path / "out" / "predictions.csv")) == Counter(
        table[table.fold == 0].subtype
    )
    assert results.methods["simpleshot"].metrics["bacc"] > 95


def test_the_skin_scenario_without_data_is_synthetic(tmp_path):
    results = fedslide.simulate("ai4skin", tmp_path, methods="simpleshot", folds=[0], figures=False)
    assert (results.synthetic, results.sites, results.spec.width, len(results.tasks["skin"])) == (
        True,
        ("HCUV", "HUSC"),
        512,
        6,
    )


def test_seven_tasks_in_one_stream(tmp_path):
    results = fedslide.simulate("tcga6-skin", tmp_path, folds=[0], settings=QUICK, figures=False)
    model = Model.load(tmp_path / "models" / "fedslide-fold0.safetensors")
    assert (model.release, len(model.classes), Counter(batch.site for batch in model.batches)["HUSC"]) == (7, 19, 1)
    assert results.methods["fedslide"].metrics["bacc"] > 80


def test_the_papers_experiments_from_one_command(own_cohort, tmp_path):
    rows = [row for row in read_csv(own_cohort / "labels.csv") if row["site"] != "West" and row["task"] == "nsclc"]
    write_csv(own_cohort / "labels.csv", [{**row, "site": row["site"].replace("North", "<$North$>")} for row in rows])
    done = run_command(
        "centres",
        "--data",
        own_cohort,
        "--out",
        tmp_path,
        "--folds",
        "0",
        "--seeds",
        "2",
        "--jobs",
        "1",
        "--set",
        "rounds=1",
    )
    assert done.returncode == 0, done.stderr
    findings = json.loads((tmp_path / "centres.json").read_text())
    assert len(findings["transfer"]) == 7 and all(len(row["bacc"]) == 3 for row in findings["transfer"])
    assert [(point["shots"], len(point["at_new_centre"])) for point in findings["few_shot"]] == [
        (k, 2) for k in (0, 2, 4, 6, 8, 10)
    ] * 2
    assert findings["centre_detection"]["simpleshot"] > 70
    assert "&lt;$North$&gt;" in (tmp_path / "centres.html").read_text()
    assert all("<svg" in (tmp_path / f"{name}.svg").read_text() for name in ("few-shot", "embeddings"))


def test_slides_add_a_macenko_row(tmp_path, monkeypatch):
    monkeypatch.setattr("fedslide.simulations.centres.experiments.SHOTS", (0,))
    (tmp_path / "slides").mkdir()
    rows = [{"slide_id": n, "label": "ab"[n % 2], "site": "XY"[n // 2 % 2], "fold": int(n >= 4)} for n in range(32)]
    for row in rows:
        blob_slide(tmp_path / "slides" / f"{row['slide_id']}.svs", (700 + 8 * row["slide_id"], 1024))
    write_csv(tmp_path / "labels.csv", rows)
    findings = study_centres(
        "auto",
        tmp_path / "out",
        Reading(tmp_path, [0], encoder="resnet50", input_size=32),
        seeds=1,
        jobs=1,
        changes={"rounds": 1, "min_steps": 1},
    )
    assert [row.trained_on for row in findings.transfer if "Macenko" in row.method] == ["X", "Y", "all centres"]


def test_centre_detection_is_not_fooled_by_the_class_mix():
    # Nine in ten of one centre's slides are LUAD, and of the other's LUSC.
    slides = [
        slide(f"p{n}", "LUAD" if (n % 10 == 0) == (n < 500) else "LUSC").replace(site="XY"[n < 500], fold=n // 10 % 2)
        for n in range(1000)
    ]
    noise = 0.1 * np.random.default_rng(0).standard_normal((1000, 2))
    knows_class, knows_centre = (
        [[float(value)] for value in values]
        for values in ([s.label == "LUAD" for s in slides], [s.site == "X" for s in slides])
    )
    assert 40 < centre_detection(slides, knows_class + noise, 0) < 60
    assert centre_detection(slides, knows_centre + noise, 0) == 100


def test_shots_are_nested_and_of_distinct_patients():
    slides = [
        slide(f"p{n}{label}", label, number=copy) for n in range(20) for label in ("LUAD", "LUSC") for copy in (0, 1)
    ]
    few, more = draw_shots(slides, 2, 0), draw_shots(slides, 6, 0)
    assert set(few) < set(more) != set(draw_shots(slides, 6, 1))
    assert len({one.patient for one in more}) == 12
