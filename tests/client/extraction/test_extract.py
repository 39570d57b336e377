import json
import os
import pickle
import shutil
import subprocess
import sys
import time

import h5py
import numpy as np
import pytest
import torch
from PIL import Image

import fedslide
from fedslide import InputError
from fedslide.client.cohorts.bag_files import read_bag, read_rows
from fedslide.client.cohorts.listing import BAG_SUFFIXES, SLIDE_SUFFIXES, one_file_each, parts_of
from fedslide.client.extraction.job import Job
from fedslide.client.extraction.readers import ReaderProcesses
from fedslide.common.encoders.feature_spec import Origin
from fedslide.common.encoders.loading import load_image_model
from fedslide.common.encoders.recipe import Recipe
from fedslide.common.runtime.threads import overlapped
from fedslide.simulations.synthetic.slides import Look, Stain, draw_texture
from helpers import read_csv, run_command, write_csv
from slides import QUICK_ENCODER, blob_slide, corrupt_tiles, dicom_slide, glass, tiff_slide, tissue

QUICK_OPTIONS = ("--encoder", "resnet50", "--input-size", "32")


@pytest.fixture
def slides(tmp_path):
    (tmp_path / "slides").mkdir()
    return tmp_path / "slides"


def statuses(out):
    return {row["slide_id"]: (row["status"], int(row["regions"])) for row in read_csv(out / "summary.csv")}


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("encoder", ["resnet50", "dinov2-small"])
def test_features_are_those_of_the_plain_way(slides, tmp_path, encoder, device):
    pixels = glass(2048, 1024)
    pixels[:, 1024:] = tissue(1024, 1024)
    pixels[256:512, 1536:1792] = 243
    fedslide.extract(
        tiff_slide(slides / "a.tif", pixels, 1.0, compression="deflate"), tmp_path, encoder=encoder, device=device
    )
    with h5py.File(tmp_path / "a.h5") as file:
        assert file["coords"][()].tolist() == [[1024, 0]]
        ours = torch.from_numpy(np.concatenate([file["features"][()], file["patch_features"][0, [1, 6]]]))
        assert file["patch_features"].shape == (1, 16, ours.shape[1])
        assert (
            json.loads(file.attrs["feature_spec"]).items()
            >= {"encoder": encoder, "mpp": 1.0, "tiling": "regions"}.items()
        )
        assert file.attrs["reader"] == "tiles"

    recipe = Recipe.choose(encoder)
    crops = [(1024, 0, 2048, 1024), (1280, 0, 1536, 256), (1536, 256, 1792, 512)]
    images = np.stack([Image.fromarray(pixels).crop(box).resize((224, 224), Image.Resampling.BICUBIC) for box in crops])
    normalised = (images / 255 - (0.485, 0.456, 0.406)) / (0.229, 0.224, 0.225)
    expected = load_image_model(recipe.encoder, recipe.folder)(torch.tensor(normalised).float().permute(0, 3, 1, 2))
    assert torch.cosine_similarity(ours, expected).min() > 0.999


def test_one_bad_slide_never_stops_the_rest(slides, tmp_path):
    whole = blob_slide(slides / "good.svs").read_bytes()
    (slides / "cut.svs").write_bytes(whole[: len(whole) // 2])
    (slides / "text.svs").write_text("not a slide")
    (slides / "gone.svs").symlink_to(tmp_path / "nowhere")
    tiff_slide(slides / "<blank>.tif", glass(1500, 1500), 1.0)
    blob_slide(slides / "unscaled.svs", mpp=None)
    corrupt_tiles(blob_slide(slides / "scratched.svs", (4096, 4096), downsamples=(1, 4)), [6 * 16 + 6])
    corrupt_tiles(blob_slide(slides / "ruined.svs", (4096, 4096), downsamples=(1, 4)), range(0, 200))
    dicom_slide(slides / "case 17", tissue(1024, 2048), 1.0)
    out = tmp_path / "out"
    done = run_command("extract", slides, "--out", out, *QUICK_OPTIONS)
    assert done.returncode == 1 and "Traceback" not in done.stderr
    failed = dict.fromkeys(("cut", "text", "gone", "unscaled", "ruined"), ("failed", 0))
    assert statuses(out) == {
        "good": ("ok", 4),
        "scratched": ("ok", 11),
        "case 17": ("ok", 2),
        "<blank>": ("empty", 0),
        **failed,
    }
    reasons = {row["slide_id"]: row["reason"] for row in read_csv(out / "summary.csv")}
    assert "truncated" in reasons["cut"] and "--mpp" in reasons["unscaled"] and "corrupt" in reasons["ruined"]
    assert reasons["scratched"] == "Regions dropped as unreadable: 1."
    assert {path.stem for path in out.glob("*.h5")} == {"good", "scratched", "case 17"}
    assert len(read_bag(out / "scratched.h5")[0]) == 11
    page = (out / "tissue.html").read_text()
    assert "&lt;blank&gt;" in page and "tissue/case%2017.jpg" in page and (out / "tissue" / "case 17.jpg").exists()


def test_ids_are_distinct_strings_and_a_collision_is_refused(slides):
    names = ["a.1.svs", "a.2.svs", "007.svs", "7.SVS", "1e5.ndpi", "NA.tiff", "m.mrxs"]
    (slides / "m").mkdir()
    for name in [*names, "._a.1.svs", "notes.txt", "m/Data0000.dat", "m/Slidedat.ini"]:
        (slides / name).touch()
    assert set(one_file_each([slides, slides / "7.SVS"], SLIDE_SUFFIXES, "")) == {
        "a.1",
        "a.2",
        "007",
        "7",
        "1e5",
        "NA",
        "m",
    }
    assert len(parts_of(slides / "m.mrxs")) == 3
    (slides / "7.tif").touch()
    with pytest.raises(InputError, match="same slide id"):
        one_file_each(slides, SLIDE_SUFFIXES, "")


def test_a_dicom_series_is_one_slide(slides):
    dicom_slide(slides / "alone", tissue(512, 512), 1.0, suffix="")
    for _ in range(2):
        dicom_slide(slides / "shared", tissue(512, 512), 1.0)
    found = one_file_each(slides, SLIDE_SUFFIXES, "")
    assert len(found) == 3 and "alone" in found
    assert [len(parts_of(path)) for path in found.values()] == [2, 2, 2]


def test_real_slides(real_data, tmp_path):
    fedslide.extract(real_data / "slides", tmp_path, macenko=True, **QUICK_ENCODER)
    assert statuses(tmp_path) == {"CMU-1-Small-Region": ("ok", 2), "tcga-no-mpp": ("failed", 0), "tiny": ("empty", 0)}
    fedslide.extract(real_data / "slides" / "tcga-no-mpp.svs", tmp_path, macenko=True, mpp=0.5, **QUICK_ENCODER)
    assert statuses(tmp_path)["tcga-no-mpp"] == ("ok", 4)
    assert len(statuses(tmp_path)) == 3


def test_a_rerun_reuses_only_what_is_still_right(slides, tmp_path):
    def run(inputs=slides, **options):
        fedslide.extract(inputs, tmp_path, **QUICK_ENCODER, **options)
        return [(tmp_path / f"{name}.h5").stat().st_mtime_ns for name in "ab"]

    for name in "ab":
        blob_slide(slides / f"{name}.svs")
    first = run()
    assert run() == first
    blob_slide(slides / "b.svs", (1024, 2048))
    assert [old == new for old, new in zip(first, run(), strict=True)] == [True, False]
    run(mpp=0.5, overwrite=True)
    assert statuses(tmp_path)["a"] == ("ok", 1)
    with pytest.raises(InputError, match="never mixed"):
        run(slides / "a.svs", tiling="overlap", overwrite=True)
    run(tiling="overlap", overwrite=True)
    assert [(spec.tiling, spec.patches) for spec in (read_bag(tmp_path / f"{name}.h5").spec for name in "ab")] == [
        ("overlap", 0)
    ] * 2
    (slides / "a.svs").write_text("damaged")
    fedslide.extract(slides, tmp_path, tiling="overlap", **QUICK_ENCODER)
    assert not (tmp_path / "a.h5").exists() and (tmp_path / "a.h5.stale").exists()


def test_another_slide_of_the_same_name_is_not_overwritten(slides, tmp_path):
    fedslide.extract(blob_slide(slides / "1.svs"), tmp_path / "out", **QUICK_ENCODER)
    with pytest.raises(InputError, match="same slide id"):
        fedslide.extract(blob_slide(tmp_path / "1.svs", (1024, 1024)), tmp_path / "out", **QUICK_ENCODER)


def test_a_file_name_that_is_not_utf8(slides, tmp_path):
    blob_slide(slides / "z.svs")
    shutil.copy(slides / "z.svs", slides / os.fsdecode(b"m\xfcller.svs"))
    (slides / os.fsdecode(b"b\xe4d.svs")).write_text("junk")
    fedslide.extract(slides, tmp_path, **QUICK_ENCODER)
    assert statuses(tmp_path) == {"b\ufffdd": ("failed", 0), "m\ufffdller": ("ok", 4), "z": ("ok", 4)}


def test_another_tools_bags_are_not_overwritten(slides, tmp_path):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file["features"] = np.ones((2, 2))
    with pytest.raises(InputError, match="not written by fedslide"):
        fedslide.extract(blob_slide(slides / "a.svs"), tmp_path, **QUICK_ENCODER)


def test_a_killed_run_resumes(slides, tmp_path):
    blob_slide(slides / "a.svs", (8192, 8192))
    command = [sys.executable, "-m", "fedslide", "extract", slides, "--out", tmp_path, *QUICK_OPTIONS]
    with subprocess.Popen(command) as process:
        while not list(tmp_path.glob(".work/*.partial")):
            assert process.poll() is None
            time.sleep(0.005)
        process.kill()
    assert not list(tmp_path.glob("*.h5"))
    (outcome,) = fedslide.extract(slides, tmp_path, **QUICK_ENCODER)
    assert len(read_bag(tmp_path / "a.h5")[0]) == outcome.regions > 40
    assert not list(tmp_path.glob(".work/*.partial"))


def test_two_runs_share_a_folder_and_do_no_slide_twice(slides, tmp_path):
    for number in range(12):
        shutil.copy(slides / "0.svs", slides / f"{number}.svs") if number else blob_slide(
            slides / "0.svs", (4096, 4096)
        )
    script = (
        "import sys, fedslide; from fedslide.client.extraction.job import Job; plan = Job.plan\n"
        "Job.plan = lambda job: (print(job.source.slide_id, flush=True), plan(job))\n"
        "assert len(fedslide.extract(sys.argv[1], sys.argv[2], encoder='resnet50', input_size=32)) == 12"
    )
    runs = [
        subprocess.Popen([sys.executable, "-c", script, slides, tmp_path], stdout=subprocess.PIPE) for _ in range(2)
    ]
    done = [name for run in runs for name in run.communicate()[0].split()]
    assert [run.returncode for run in runs] == [0, 0]
    assert sorted(map(int, done)) == list(range(12))
    assert len(statuses(tmp_path)) == 12


def test_queues_are_bounded():
    taken = []
    for value in overlapped(abs, (taken.append(number) or number for number in range(50)), threads=2):
        assert len(taken) <= value + 4
    assert value == 49


@pytest.mark.parametrize(("name", "rows"), [("clam", 151), ("trident", 185), ("stamp", 161)])
def test_other_tools_real_files(real_data, name, rows):
    bag, spec = read_bag(real_data / "features" / f"{name}.h5")
    assert (spec.maker and spec.maker.split()[0].lower()) == (None if name == "clam" else name)
    assert (bag.regions.shape, spec.encoder) == ((rows, 512), None)
    assert read_bag(real_data / "features" / f"{name}.h5", "resnet18")[1].encoder == "resnet18"


def test_pt_and_npy_bags(tmp_path):
    features = torch.randn(5, 8)
    for folder in ("h5_files", "pt_files"):
        (tmp_path / folder).mkdir()
    torch.save(features, tmp_path / "pt_files" / "a.pt")
    np.save(tmp_path / "b.npy", features.numpy())
    with h5py.File(tmp_path / "h5_files" / "a.h5", "w") as file:
        file["features"] = features.numpy()
    found = one_file_each(tmp_path, BAG_SUFFIXES, "")
    assert found == {"a": tmp_path / "h5_files" / "a.h5", "b": tmp_path / "b.npy"}
    torch.save(features.numpy(), tmp_path / "trident.pt")
    for path in (tmp_path / "pt_files" / "a.pt", tmp_path / "b.npy", tmp_path / "trident.pt"):
        rows = torch.tensor([3, 0, 3])
        assert torch.equal(read_rows(path, lambda _, rows=rows: rows).regions, read_bag(path).bag.regions[rows])
        assert torch.equal(read_bag(path)[0].regions, read_bag(found["a"])[0].regions)


@pytest.mark.filterwarnings("ignore:Detected pickle protocol")
def test_pickled_code_is_never_run(tmp_path):
    class Trap:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    torch.save(Trap(), tmp_path / "a.pt")
    (tmp_path / "b.pt").write_bytes(pickle.dumps(Trap()))
    np.save(tmp_path / "c.npy", np.array([Trap()]), allow_pickle=True)
    torch.save(np.array([Trap()]), tmp_path / "d.pt")
    for name in ("a.pt", "b.pt", "c.npy", "d.pt"):
        with pytest.raises(InputError, match="not a readable bag"):
            read_bag(tmp_path / name)
    assert not (tmp_path / "ran").exists()


def test_simulate_and_predict_take_slides_and_extract_each_once(slides, tmp_path, monkeypatch):
    rng, looks = np.random.default_rng(0), {"glands": Look(lumen=30, lumina_per_mm2=90), "solid": Look(nucleus=8)}
    rows = [{"slide_id": f"{label}{n}", "label": label, "fold": n % 4, "mpp": ""} for label in looks for n in range(12)]
    for row in rows:
        texture = draw_texture(looks[row["label"]], Stain(), 1.0, rng)
        blob_slide(
            slides / f"{row['slide_id']}.svs", (1024, 1024), mpp=None if row is rows[1] else 1.0, texture=texture
        )
    rows[1]["mpp"] = "1,0"
    (slides / "solid11.svs").write_text("damaged")
    write_csv(tmp_path / "labels.csv", rows)
    done = run_command(
        "simulate",
        "auto",
        "--no-figures",
        "--data",
        tmp_path,
        "--out",
        tmp_path,
        "--method",
        "statistics",
        "--folds",
        "0",
        *QUICK_OPTIONS,
    )
    results = json.loads((tmp_path / "results.json").read_text())
    assert (done.returncode, [slide["slide_id"] for slide in results["left_out"]]) == (1, ["solid11"])
    assert results["methods"]["statistics"]["metrics"]["acc"] == 100

    model = tmp_path / "models" / "statistics-fold0.safetensors"
    fedslide.extract(slides / "solid0.svs", tmp_path / "other", macenko=True, **QUICK_ENCODER)
    with pytest.raises(InputError, match="stain macenko where none is expected"):
        fedslide.predict(model, tmp_path / "other")
    monkeypatch.setattr(Job, "plan", None)
    answers = fedslide.predict(model, [slides / "glands0.svs", slides / "solid0.svs"])
    assert [answer.predicted_label for answer in answers] == ["glands", "solid"]


def test_declared_and_undeclared_bags_do_not_match(cohort, model_file, tmp_path):
    bag = cohort / "features" / "synthetic-000000.h5"
    fedslide.simulate(
        "auto", tmp_path, data=cohort, methods="statistics", folds=[0], features_from="uni", figures=False
    )
    declared = tmp_path / "models" / "statistics-fold0.safetensors"
    assert fedslide.predict(declared, bag, features_from="uni")[0].predicted_task == "nsclc"
    with pytest.raises(InputError, match="--features-from uni"):
        fedslide.predict(declared, bag)
    with pytest.raises(InputError, match="encoder uni where undeclared"):
        fedslide.predict(model_file, bag, features_from="uni")
    with pytest.raises(InputError, match="another tool"):
        fedslide.predict(declared, blob_slide(tmp_path / "a.svs", (300, 300)))


@pytest.mark.parametrize(
    ("encoder", "complaint"), [("titan", "--encoder titan"), ("local", "folder"), (".", "Unknown encoder")]
)
def test_a_model_file_cannot_choose_code_or_a_path(encoder, complaint):
    with pytest.raises(InputError, match=complaint):
        Recipe.matching(Origin(encoder=encoder, tiling="regions"), None)


def test_reader_processes_give_the_bags_that_threads_do(slides, tmp_path, monkeypatch):
    blob_slide(slides / "good.svs")
    corrupt_tiles(blob_slide(slides / "scratched.svs", (4096, 4096), downsamples=(1, 4)), [6 * 16 + 6])
    threads = fedslide.extract(slides, tmp_path / "threads", macenko=True, **QUICK_ENCODER)
    monkeypatch.setattr("fedslide.client.extraction.pipeline.readers_for", lambda _: ReaderProcesses(2))
    assert fedslide.extract(slides, tmp_path / "processes", macenko=True, **QUICK_ENCODER) == threads
    assert "dropped" in threads[1].reason
    for name in ("good.h5", "scratched.h5"):
        assert torch.equal(*(read_bag(tmp_path / kind / name).bag.patches for kind in ("threads", "processes")))
