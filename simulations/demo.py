"""The demo: synthetic slides from three hospitals, extracted, learned in a private federation, and predicted."""

from concurrent.futures import ThreadPoolExecutor
from itertools import product
from pathlib import Path

import numpy as np

from fedslide.client.answers.predict import predict
from fedslide.client.extraction.extract import extract
from fedslide.common.output.progress import progress, say
from fedslide.common.runtime.devices import usable_cores
from fedslide.common.runtime.seeds import derive_seed
from fedslide.common.storage.files import make_folder, write_file, write_table, written_aside
from fedslide.simulations.results import Results
from fedslide.simulations.simulate import simulate
from fedslide.simulations.synthetic.slides import Look, Stain, draw_texture, tissue_painter, write_slide

HOSPITALS = {"North": Stain(1.15, 0.8), "South": Stain(0.85, 1.25), "West": Stain(1.0, 0.6)}
CLASSES = {
    ("nsclc", "LUAD"): Look(nucleus=4, nuclei_per_mm2=2200, lumen=26, lumina_per_mm2=70),
    ("nsclc", "LUSC"): Look(nucleus=7, nuclei_per_mm2=1700),
    ("brca", "IDC"): Look(nucleus=4, nuclei_per_mm2=4200, lumen=11, lumina_per_mm2=130),
    ("brca", "ILC"): Look(nucleus=2.5, nuclei_per_mm2=2000, elongation=3),
}
# For each class at each hospital. With far fewer, the noise would drown what they teach.
PATIENTS = 55
ENCODER, INPUT_SIZE = "resnet50", 56
SCENARIO = """\
tasks = ["nsclc", "brca"]
data = "cohort"
epsilon = 8

[settings.fedslide]
width = 48
rounds = 8
min_steps = 9
"""


def run_demo(out: Path, device: str) -> Results:
    say(f"This demo uses synthetic slides, and {ENCODER} at {INPUT_SIZE} px in place of a pathology encoder at 224 px.")
    rows = [
        (f"synthetic-{site}-{label}-{number}", task, label, site, number % 5)
        for site, (task, label), number in product(HOSPITALS, CLASSES, range(PATIENTS))
    ]
    newcomers = [(f"synthetic-new-{label}", task, label, "North", 0) for task, label in CLASSES]
    _write_slides(out / "cohort" / "slides", rows)
    _write_slides(out / "new-slides", newcomers)
    write_table(out / "cohort" / "labels.csv", ("slide_id", "task", "label", "site", "fold"), rows)
    write_file(out / "demo.toml", SCENARIO)

    extract(
        out / "cohort" / "slides", out / "cohort" / "features", encoder=ENCODER, input_size=INPUT_SIZE, device=device
    )
    say(f"Tissue pictures: {out / 'cohort' / 'features' / 'tissue.html'}")
    results = simulate(out / "demo.toml", out, folds=[0], device=device, synthetic=True)
    for answer in predict(
        out / "models" / "fedslide-fold0.safetensors", out / "new-slides", out / "new-slides", device=device
    ):
        say(f"{answer.slide_id}: {answer.predicted_label}, probability {answer.probability:.2f}, {answer.status}")
    say(f"Their heatmaps: {out / 'new-slides' / 'predictions.html'}")
    return results


def _write_slides(folder: Path, rows: list[tuple[str, str, str, str, int]]) -> None:
    def write(row: tuple[str, str, str, str, int]) -> None:
        name, task, label, site, _ = row
        if (folder / f"{name}.svs").exists():
            return
        rng = np.random.default_rng(derive_seed(name))
        usual = HOSPITALS[site]
        stain = Stain(usual.haematoxylin * rng.uniform(0.9, 1.1), usual.eosin * rng.uniform(0.9, 1.1))
        blob = (rng.uniform(490, 535), rng.uniform(490, 535), rng.uniform(470, 520), rng.uniform(470, 520))
        painter = tissue_painter(draw_texture(CLASSES[task, label], stain, 1.0, rng), [blob])
        with written_aside(folder / f"{name}.svs") as aside:
            write_slide(aside, painter, (1024, 1024), mpp=1.0)

    make_folder(folder)
    with ThreadPoolExecutor(usable_cores()) as pool, progress("Writing slides", len(rows)) as advance:
        for _ in pool.map(write, rows):
            advance(1)
