import json
import shutil

import numpy as np
import pytest

import fedslide
from fedslide import InputError
from fedslide.client.cohorts.cache import Cache
from fedslide.common.model import Model
from fedslide.simulations.studies.folds import split, with_folds
from fedslide.simulations.trials.scoring import NEVER, Examiner, Snapshot
from helpers import CPU, KIDNEY, LUNG, QUICK, read_csv, run_command, slide, write_csv

METHODS = ["fedslide", "adafgrad", "statistics", "joint", "finetune"]


@pytest.fixture(scope="module")
def run(cohort, tmp_path_factory):
    out = tmp_path_factory.mktemp("run")
    methods = [word for name in METHODS for word in ("--method", name)]
    done = run_command(
        "simulate",
        "auto",
        "--data",
        cohort,
        "--out",
        out,
        "--folds",
        "0,1",
        "--no-figures",
        "--set",
        "learning_rate=2e-3",
        "--set",
        "rounds=6",
        *methods,
    )
    assert done.returncode == 0, done.stderr
    return out, done.stdout, json.loads((out / "results.json").read_text())["methods"]


def test_the_command_writes_its_files(run):
    out, printed, methods = run
    assert {path.name for path in out.glob("models/*.safetensors")} == {
        f"{m}-fold{k}.safetensors" for m in METHODS for k in (0, 1)
    }
    assert all(
        methods["fedslide"]["metrics"][name] is not None
        for name in ("acc", "bacc", "masked_acc", "auc", "macc", "bwt", "fwt", "fgt")
    )
    assert set(methods["fedslide"]["heads"]) == {"hit", "closed_form"}
    for text in (printed, (out / "report.html").read_text()):
        assert all(word in text for word in (*METHODS, "HIT head", "closed-form head"))


def test_reported_accuracy_follows_from_the_predictions(run):
    out, _, methods = run
    rows = read_csv(out / "predictions.csv")
    for method in METHODS:
        for fold in methods[method]["folds"]:
            own = [row for row in rows if (row["method"], int(row["fold"])) == (method, fold["fold"])]
            right = [(row["task"], row["label"]) == (row["predicted_task"], row["predicted_label"]) for row in own]
            assert fold["metrics"]["acc"] == pytest.approx(100 * np.mean(right))


def test_finetuning_forgets_and_the_others_do_not(run):
    methods = run[2]
    assert methods["finetune"]["metrics"]["fgt_class_il"] > 40
    assert methods["adafgrad"]["metrics"]["acc"] > methods["finetune"]["metrics"]["acc"] + 10
    assert methods["fedslide"]["heads"]["hit"]["fgt_class_il"] < 15


def test_predict_agrees_with_the_simulation(run, cohort):
    rows = [row for row in read_csv(run[0] / "predictions.csv") if (row["method"], row["fold"]) == ("fedslide", "1")]
    bags = [cohort / "features" / f"{row['slide_id']}.h5" for row in rows]
    for row, answer in zip(rows, fedslide.predict(run[0] / "models" / "fedslide-fold1.safetensors", bags), strict=True):
        assert answer.predicted_label == row["predicted_label"]
        assert answer.probability == pytest.approx(float(row["probability"]), abs=1e-4)


def test_test_labels_change_no_prediction(own_cohort, tmp_path):
    rows = [{**row, "fold": index % 3} for index, row in enumerate(read_csv(own_cohort / "labels.csv"))]
    found = []
    for name in ("true", "false"):
        write_csv(own_cohort / "labels.csv", rows)
        results = fedslide.simulate("tcga6", tmp_path / name, data=own_cohort, folds=[0], settings=QUICK, figures=False)
        answers = [
            (r["slide_id"], r["predicted_label"], r["probability"])
            for r in read_csv(tmp_path / name / "predictions.csv")
        ]
        found.append((answers, (tmp_path / name / "models" / "fedslide-fold0.safetensors").read_bytes()))
        rows = [
            {**row, "label": {"nsclc": "LUSC", "rcc": "PRCC"}[row["task"]]} if row["fold"] == 0 else row for row in rows
        ]
    assert results.methods["fedslide"].metrics["acc"] < 60
    assert found[0] == found[1]


def test_sites_have_their_own_order_and_time(cohort, tmp_path):
    (tmp_path / "plan.toml").write_text(
        f'tasks = ["nsclc", "rcc"]\ndata = "{cohort}"\n[sites.North]\norder = ["rcc", "nsclc"]\n'
        '[sites.west]\nstart = 5\norder = ["lung"]\n[settings.statistics]\nshrinkage = 0.5\n'
    )
    results = fedslide.simulate(tmp_path / "plan.toml", tmp_path, methods="statistics", folds=[0], figures=False)
    method = results.methods["statistics"]
    assert [set(stage) for stage in method.folds[0].accuracy_by_stage] == [{"nsclc", "rcc"}] * 3
    assert method.settings.shrinkage == 0.5
    batches = Model.load(tmp_path / "models" / "statistics-fold0.safetensors").batches
    assert list(map(str, batches)) == ["North/1", "North/2", "South/1", "South/2", "West/1"]


def test_without_data_every_output_says_synthetic(tmp_path):
    done = run_command("simulate", "tcga6", "--out", tmp_path, "--method", "statistics", "--folds", "0")
    assert "synthetic" in done.stdout
    assert "synthetic" in (tmp_path / "report.html").read_text()
    assert json.loads((tmp_path / "results.json").read_text())["synthetic"]
    assert all("synthetic" in row["slide_id"] for row in read_csv(tmp_path / "predictions.csv"))
    assert Model.load(tmp_path / "models" / "statistics-fold0.safetensors").synthetic


def test_a_class_withheld_everywhere_counts_as_wrong(own_cohort, tmp_path):
    rows = read_csv(own_cohort / "labels.csv")
    for index, row in enumerate(rows):
        row.update(fold=index % 2, label="<b>rare" if index < 4 else row["label"])
    write_csv(own_cohort / "labels.csv", rows)
    results = fedslide.simulate("auto", tmp_path, data=own_cohort, methods="statistics", folds=[0], figures=False)
    assert results.methods["statistics"].metrics["bacc"] <= 100 * 5 / 6
    assert sum(row["label"] == "<b>rare" for row in read_csv(tmp_path / "predictions.csv")) == 2
    assert "&lt;b&gt;rare" in (tmp_path / "report.html").read_text()


@pytest.mark.parametrize(
    ("options", "complaint"),
    [
        ({"methods": ["fedslid"]}, "Did you mean 'fedslide'"),
        ({"folds": [7]}, "no fold 7"),
        ({"site_column": "centre"}, "no column 'centre'"),
        ({"site_column": "site", "pooled": True}, "either"),
        ({"site_column": "patient_id", "methods": "statistics", "folds": [0]}, "no site has 5 training patients"),
        ({"device": "tpu"}, "Unknown device"),
        ({"settings": {"rounds": 0}}, "rounds"),
    ],
)
def test_mistaken_options_are_refused(cohort, tmp_path, options, complaint):
    with pytest.raises(InputError, match=complaint):
        fedslide.simulate("auto", tmp_path, data=cohort, **options)


def test_a_refusal_is_one_message_and_status_2(own_cohort, tmp_path):
    shutil.rmtree(own_cohort / "features")
    done = run_command("simulate", "auto", "--data", own_cohort, "--out", tmp_path / "out")
    lines = [line for line in done.stderr.splitlines() if not line.endswith("...")]  # A slow start shows progress.
    assert (done.returncode, len(lines)) == (2, 1)


def test_made_folds_are_stratified_and_patient_disjoint():
    slides = [slide(f"p{n}", "LUAD" if n < 10 else "LUSC", number=copy) for n in range(50) for copy in range(2)]
    slides = with_folds(slides, seed=0)
    for fold in range(5):
        training, test = split(slides, fold, False, 0)
        assert not {one.patient for one in training} & {one.patient for one in test}
        assert (len(test), sum(one.label == "LUAD" for one in test)) == (20, 4)
        assert sorted(one.slide_id for part in split(slides, fold, True, 0) for one in part) == sorted(
            one.slide_id for one in training
        )


def test_scoring_by_hand():
    slides = [slide("a"), slide("b", "LUSC"), slide("c", "CCRCC", "rcc"), slide("d", "CHRCC", "rcc")]
    examiner = Examiner(slides, [LUNG, KIDNEY], 0, Cache(), CPU)
    # Columns: LUAD, LUSC, CCRCC, PRCC, CHRCC. The last is never learned, and b is drawn to the wrong organ.
    first = np.array([[0, -1, *[NEVER] * 3], [-1, 0, *[NEVER] * 3], [0, -1, *[NEVER] * 3], [0, -1, *[NEVER] * 3]])
    final = np.array([[0, -1, -2, -3, NEVER], [-2, -1, 0, -3, NEVER], [-3, -2, 0, -1, NEVER], [-3, -2, -1, 0, NEVER]])
    found = examiner.summarise([Snapshot(first), Snapshot(final)], {"nsclc": 0, "rcc": 1}, None)
    expected = {"acc": 50, "bacc": 50, "masked_acc": 75, "auc": 3.5 / 4, "macc": 75, "mean_masked_acc": 87.5}
    assert (
        found.items() >= {**expected, "fgt": 0, "bwt": 0, "fgt_class_il": 50, "bwt_class_il": -50, "fwt": None}.items()
    )
