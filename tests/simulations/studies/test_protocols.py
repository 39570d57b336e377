"""Splits, sites, orders, switches, and runs that resume."""

import shutil
from collections import Counter

import h5py
import numpy as np
import pytest
import torch

import fedslide
from fedslide import InputError
from fedslide.common.model import Model
from fedslide.simulations.studies.folds import draw, with_sites
from fedslide.simulations.studies.variants import SWITCHES, read_variants
from fedslide.simulations.trials import pool
from helpers import QUICK, read_csv, slide, write_csv

SLIDES = [
    slide(f"{label}{n}", label, task, copy)
    for task, label in (("nsclc", "LUAD"), ("nsclc", "LUSC"), ("esca", "ESAD"))
    for n in range(100)
    for copy in range(2)
]


def simulate(out, cohort, scenario="auto", methods="statistics", folds=(0,), **options):
    return fedslide.simulate(scenario, out, data=cohort, methods=methods, folds=folds, jobs=1, figures=False, **options)


def patients(slides):
    return {one.patient for one in slides}


def test_draws_keep_the_ratios_and_patients_apart():
    tests = []
    for number in range(3):
        learned, test = draw(SLIDES, number, {"esca": (48, 12, 40)}, False, 0)
        parts = [[s for s in learned if s.validation is marked] for marked in (False, True)] + [test]
        counts = [Counter(one.label for one in part) for part in parts]
        assert [[count[label] // 2 for count in counts] for label in ("LUSC", "ESAD")] == [[80, 10, 10], [48, 12, 40]]
        assert sum(len(patients(part)) for part in parts) == 300
        tuned_on, scored = draw(SLIDES, number, {"esca": (48, 12, 40)}, True, 0)
        assert (patients(tuned_on), patients(scored)) == (patients(parts[0]), patients(parts[1]))
        tests.append(frozenset(patients(test)))
    assert len(set(tests)) == 3


def test_a_draw_trains_on_exactly_its_share(cohort, tmp_path):
    results = simulate(tmp_path, cohort, draws=2, folds=None, pooled=True)
    assert [fold.fold for fold in results.methods["statistics"].folds] == [0, 1]
    assert Model.load(tmp_path / "models" / "statistics-fold1.safetensors").patients == (48,) * 5


def test_dealt_sites_have_the_chosen_skew():
    def largest_share(skew):
        dealt = with_sites(SLIDES, 5, skew, 0)
        assert len({(one.patient, one.site) for one in dealt}) == 300
        return np.mean(
            [
                max(Counter(s.site for s in dealt if s.label == label).values()) / 200
                for label in ("LUAD", "LUSC", "ESAD")
            ]
        )

    assert largest_share(0) == pytest.approx(0.2)
    assert 0.2 < largest_share(0.1) < 0.4 < largest_share(10)


def test_any_order_and_dealt_sites_keep_the_test_slides(cohort, tmp_path):
    results = simulate(tmp_path / "a", cohort, order=["RCC", "nsclc"], sites=2, skew=0.2)
    assert (list(results.tasks), results.sites) == (["rcc", "nsclc"], ("site1", "site2"))
    assert set(results.methods["statistics"].folds[0].accuracy_by_stage[0]) == {"rcc"}
    simulate(tmp_path / "b", cohort)
    first, second = ([row["slide_id"] for row in read_csv(tmp_path / name / "predictions.csv")] for name in "ab")
    assert first == second


@pytest.mark.parametrize(("plan", "batches", "stages"), [("leaves = 1", 1, 2), ("leaves = 1\nreturns = 4", 2, 3)])
def test_a_site_drops_out(cohort, tmp_path, plan, batches, stages):
    (tmp_path / "plan.toml").write_text(f"[sites.West]\n{plan}\n")
    simulate(tmp_path, cohort, tmp_path / "plan.toml", "fedslide", settings=QUICK)
    model = Model.load(tmp_path / "models" / "fedslide-fold0.safetensors")
    assert (sum(name.site == "West" for name in model.batches), model.release) == (batches, stages)
    assert "West" in model.contributors


def test_every_switch_changes_the_model(cohort, tmp_path):
    methods = ["ablations", "fedslide+pooled", "fedslide+small-buffer"]
    simulate(tmp_path, cohort, methods=methods, settings={**QUICK, "buffer_regions": 30})
    models = {path.read_bytes() for path in tmp_path.glob("models/*.safetensors")}
    assert len(models) == len(SWITCHES.keys() - {"private", "open"}) + 1
    assert Model.load(tmp_path / "models" / "fedslide+no-hit-fold0.safetensors").network is None
    (head,) = Model.load(tmp_path / "models" / "fedslide+no-closed-form-fold0.safetensors").heads
    assert head.kind == "network"


def test_groups_take_switches():
    names = [variant.name for variant in read_variants(["paper+pooled", "derpp+pooled"])]
    assert len(names) == len(set(names)) == 19
    assert "adafgrad+small-buffer+pooled" in names


@pytest.mark.parametrize(
    ("options", "complaint"),
    [
        ({"methods": "finetune+no-ovla"}, "nothing for \\+no-ovla"),
        ({"methods": "fedslide+no-standins"}, "Did you mean 'no-stand-ins'"),
        ({"methods": "fedslide+rounds=0"}, "rounds"),
        ({"methods": "mine.py"}, "no file"),
        ({"methods": []}, "at least one"),
        ({"order": ["rcc"]}, "each task once"),
        ({"order": ["rcc", "lungs"]}, "unknown task 'lungs'"),
        ({"skew": 1}, "--sites"),
        ({"sites": 3, "pooled": True}, "only one"),
        ({"draws": 2, "fold_column": "fold"}, "its own splits"),
    ],
)
def test_mistaken_protocols_are_refused(cohort, tmp_path, options, complaint):
    with pytest.raises(InputError, match=complaint):
        simulate(tmp_path, cohort, **options)


def test_a_rerun_repeats_only_what_has_changed(own_cohort, tmp_path, monkeypatch):
    ran, run_trial, out = [], pool.run_trial, tmp_path / "out"

    def counted(trial, *others):
        ran.append(trial.fold)
        assert ran != [0, 1], "cut off"
        return run_trial(trial, *others)

    def reruns(cohort=own_cohort, folds=(0,), **options):
        before = len(ran)
        simulate(out, cohort, methods="simpleshot", folds=folds, **options)
        return ran[before:]

    monkeypatch.setattr(pool, "run_trial", counted)
    with pytest.raises(AssertionError, match="cut off"):
        reruns(folds=[0, 1])
    assert reruns(folds=[0, 1]) == [1]
    predictions = (out / "predictions.csv").read_text()
    assert reruns(shutil.copytree(own_cohort, tmp_path / "moved"), [0, 1]) == []
    assert (out / "predictions.csv").read_text() == predictions

    (out / "models" / "simpleshot-fold0.safetensors").write_bytes(b"cut short")
    assert reruns() == [0]
    with h5py.File(own_cohort / "features" / "synthetic-000007.h5", "r+") as file:
        file["features"][0, 0] += 1
    assert reruns() == [0]
    rows = read_csv(own_cohort / "labels.csv")
    write_csv(own_cohort / "labels.csv", [{**rows[0], "label": "LUSC"}, *rows[1:]])
    assert (reruns(), reruns(), reruns(settings={"rounds": 3})) == ([0], [], [0])


def test_a_trial_takes_the_gpu_that_is_free(tmp_path, monkeypatch):
    monkeypatch.setattr(pool, "run_trial", lambda trial, device, *_: (device, None))
    seats = [torch.device("cuda:0"), torch.device("cuda:1")]
    with pool.FileLock(tmp_path / "0"):
        assert pool._run(0, None, seats, str(tmp_path), pool.Pipe()[0])[1] == seats[1]
    assert pool._run(0, None, seats, str(tmp_path), pool.Pipe()[0])[1] == seats[0]
