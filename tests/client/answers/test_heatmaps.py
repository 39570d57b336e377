import json
import re
import shutil
import subprocess
from urllib.parse import unquote

import cv2
import h5py
import numpy as np
import pytest
import torch

import fedslide
from fedslide.client.answers.geometry import read_geometry
from fedslide.client.cohorts.bag_files import read_bag
from fedslide.common.bags import Bag
from fedslide.common.model import Model
from fedslide.common.release.fusion import Fusion
from fedslide.common.release.scorer import Scorer
from helpers import CPU, read_csv
from slides import glass, tiff_slide

BROWSER = shutil.which("chromium") or shutil.which("chromium-browser")
GRID = 256 * np.array([(x, y) for y in range(1, 3) for x in range(4)])
TRICKY = "=<img src=x onerror=alert(1)>"


def rows_of(cohort, numbers):
    return torch.cat([read_bag(cohort / "features" / f"synthetic-{n:06d}.h5")[0].regions for n in numbers])


@pytest.fixture(scope="module")
def mixed(cohort):
    """Seven regions of kidney and, at index 5, one of lung."""
    rows = rows_of(cohort, [120, 121, 122])[:8].clone()
    rows[5] = rows_of(cohort, [0])[0]
    return rows


def write_bag(path, rows, coords, **attributes):
    path.parent.mkdir(exist_ok=True)
    with h5py.File(path, "w") as file:
        file["features"], file["coords"] = rows.numpy(), coords
        file.attrs.update(attributes)


@pytest.mark.parametrize("hit_share", [0, 1])
def test_each_head_finds_the_region_that_speaks_against_the_answer(model_file, mixed, hit_share):
    scorer = Scorer(Model.load(model_file).replace(fusion=Fusion(shares=(hit_share, 1 - hit_share))), CPU)
    lung = [name.task for name in scorer.model.classes].index("nsclc")
    (row,) = scorer.log_probabilities(described := scorer.describe([Bag(mixed)]))
    assert scorer.relevance(Bag(mixed), [own[0] for own in described], row, lung).argmax() == 5


def test_the_closed_form_relevance_is_what_removing_a_region_costs(model_file, cohort):
    scorer, rows = Scorer(Model.load(model_file).replace(fusion=Fusion(shares=(0, 1))), CPU), rows_of(cohort, range(20))
    bags = [Bag(rows), *(Bag(torch.cat([rows[:n], rows[n + 1 :]])) for n in range(len(rows)))]
    found = scorer.log_probabilities(described := scorer.describe(bags))
    odds = found[:, 0] - found[:, 1:].logsumexp(1)
    costs = odds[0] - odds[1:]
    assert (scorer.relevance(bags[0], [own[0] for own in described], found[0], 0) - costs).norm() < 0.15 * costs.norm()


@pytest.mark.parametrize(
    ("tool", "side", "in_microns"), [("clam", 1024, False), ("trident", 1024, False), ("stamp", 256, True)]
)
def test_other_tools_geometry(real_data, tool, side, in_microns):
    geometry = read_geometry(real_data / "features" / f"{tool}.h5")
    assert (geometry.side, geometry.in_microns) == (side, in_microns)


@pytest.fixture(scope="module")
def out(model_file, mixed, tmp_path_factory):
    folder = tmp_path_factory.mktemp("heatmaps")
    pixels = glass(1024, 768)
    for index, (x, y) in enumerate(GRID):  # Each region's grey tells its index.
        pixels[y : y + 256, x : x + 256] = 100 + 10 * index
    (folder / "slides").mkdir()
    for name in ("pixels", "microns", "far"):
        tiff_slide(folder / "slides" / f"{name}.tiff", pixels, mpp=0.5 if name == "microns" else None)
    write_bag(folder / "features" / "pixels.h5", mixed, GRID)
    write_bag(folder / "features" / "far.h5", mixed, 9 * GRID)
    write_bag(folder / "features" / f"{TRICKY}.h5", mixed[:3], GRID)
    for name in ("microns", "alone"):
        write_bag(folder / "features" / f"{name}.h5", mixed, GRID / 2, unit="um", tile_size_um=128.0)
    fedslide.predict(model_file, folder / "features", folder / "out", task="nsclc")
    return folder / "out"


@pytest.mark.parametrize("name", ["pixels", "microns"])
def test_picture_crops_and_geojson_agree_on_the_top_region(out, name):
    folder = out / "heatmaps" / name
    features = json.loads((folder / "regions.geojson").read_text())["features"]
    assert [feature["properties"]["objectType"] for feature in features] == ["detection"] * 8 + ["annotation"] * 4
    assert features[8]["geometry"]["coordinates"] == [[[256, 512], [512, 512], [512, 768], [256, 768], [256, 512]]]
    assert np.median(cv2.imread(str(folder / "top1.png"))) == pytest.approx(150, abs=2)
    picture = cv2.imread(str(folder / "heatmap.png")).astype(int)
    warmth = [picture[int(1.25 * (y + 128)), int(1.25 * (x + 128))] @ [-1, 0, 1] for x, y in GRID]
    assert picture.shape == (960, 1280, 3) and np.argmax(warmth) == 5


def test_what_cannot_be_drawn_is_said(out):
    reasons = {row["slide_id"]: row["reason"] for row in read_csv(out / "predictions.csv")}
    assert "--mpp" in reasons["alone"] and "do not fit" in reasons["far"] and f"'{TRICKY}" in reasons
    assert {path.name for path in (out / "heatmaps" / "alone").iterdir()} == {"heatmap.png"}
    assert {path.name for path in (out / "heatmaps" / "far").iterdir()} == {"heatmap.png", "regions.geojson"}
    page = (out / "predictions.html").read_text()
    assert "not a medical device" in page and "<img src=x" not in page
    assert {source[:11] for source in re.findall(r'src="([^"]*)"', page)} == {"data:image/"}


@pytest.mark.skipif(not BROWSER, reason="no Chromium")
def test_the_page_sorts_and_opens_in_a_browser(model_file, cohort, out, tmp_path):
    bags = [out.parent / "features", *sorted((cohort / "features").iterdir())[:30]]
    answers = fedslide.predict(model_file, bags, tmp_path)
    probe = """<script>
    const ids = () => [...document.querySelectorAll(".id")].map(cell => cell.textContent);
    const found = {first: ids(), shut: document.querySelector(".map").offsetParent === null};
    for (const n of [1, 2]) { document.querySelectorAll("thead button")[3].click(); found[n] = ids(); }
    document.getElementById("all").click();
    found.open = document.querySelector(".map").offsetParent !== null;
    document.body.textContent = encodeURIComponent(JSON.stringify(found));
    </script>"""
    (tmp_path / "probe.html").write_text((tmp_path / "predictions.html").read_text() + probe)
    offline = ["--headless", "--no-sandbox", "--disable-background-networking", "--host-resolver-rules=MAP * ~NOTFOUND"]
    command = [BROWSER, *offline, f"--user-data-dir={tmp_path}/profile", "--dump-dom", tmp_path / "probe.html"]
    dom = subprocess.run(command, capture_output=True, text=True, timeout=120).stdout
    found, by_id = json.loads(unquote(re.search(r"<body>(.*?)\s*</body>", dom)[1])), {a.slide_id: a for a in answers}
    assert found["shut"] and found["open"] and TRICKY in found["first"]
    is_ok = [by_id[name].status == "ok" for name in found["first"]]
    assert is_ok == sorted(is_ok) and len(set(is_ok)) == 2
    rising = sorted(answer.probability for answer in answers)
    assert [[by_id[name].probability for name in found[turn]] for turn in "12"] == [rising, rising[::-1]]


def test_the_first_stamps_coordinates_become_microns(tmp_path):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file["feats"], file["coords"] = np.ones((8, 4)), GRID // 256 * 224
    geometry = read_geometry(tmp_path / "a.h5")
    assert (geometry.corners.tolist(), geometry.side, geometry.in_microns) == (GRID.tolist(), 256, True)


def test_a_long_page_pictures_only_its_most_doubtful_slides(model_file, mixed, tmp_path, monkeypatch):
    monkeypatch.setattr("fedslide.client.answers.outputs.PICTURED_ON_THE_PAGE", 2)
    for name in "abc":
        write_bag(tmp_path / "bags" / f"{name}.h5", mixed, GRID)
    fedslide.predict(model_file, tmp_path / "bags", tmp_path / "out")
    page = (tmp_path / "out" / "predictions.html").read_text()
    assert page.count('class="map"') == 2 and "of the 1 surest" in page
    assert len(list((tmp_path / "out").glob("heatmaps/*/heatmap.png"))) == 3
