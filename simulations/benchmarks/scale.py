"""One fold of a cohort, and of ten jittered copies of it: how the time and one site's memory grow.

python -m fedslide.simulations.benchmarks.scale COHORT [time] [memory]
"""

import os
import tempfile
import time
from pathlib import Path

import h5py
import numpy as np

from fedslide.client.cohorts.bag_files import read_bag
from fedslide.client.cohorts.cohort import Cohort
from fedslide.client.cohorts.labels import infer_tasks
from fedslide.client.cohorts.slide import grouped
from fedslide.client.daemon.folder import SiteFolder
from fedslide.client.daemon.intake import add_cohort
from fedslide.common.storage.files import make_folder, write_file, write_table
from fedslide.server.daemon.folder import add_task
from fedslide.simulations.benchmarks.harness import parser_for
from fedslide.simulations.federations.loopback import Loopback, children_of, wait_for
from fedslide.simulations.simulate import simulate
from fedslide.simulations.trials.peak_memory import peak_megabytes

COPIES, JITTER, CACHE_MEGABYTES = 10, 0.2, 256


def multiplied(cohort: Cohort, folder: Path) -> Path:
    """The copies are synthetic patients, each in its original's fold."""
    rng, rows, features = np.random.default_rng(0), [], make_folder(folder / "features")
    for slide in cohort.with_files(cohort.slides("site", "fold")):
        regions = read_bag(Path(slide.path))[0].regions.numpy()
        for copy in range(COPIES):
            with h5py.File(features / f"{copy}-{slide.slide_id}.h5", "w") as file:
                file["features"] = regions + JITTER * rng.standard_normal(regions.shape[1], np.float32)
            rows.append(
                (f"{copy}-{slide.slide_id}", f"{copy}-{slide.patient}", slide.task, slide.label, slide.site, slide.fold)
            )
    write_table(folder / "labels.csv", ("slide_id", "patient_id", "task", "label", "site", "fold"), rows)
    return folder


def site_alone(data: Path, root: Path) -> tuple[int, float | None]:
    """The largest site's slides, and the peak of its daemon's worker in a real federation that learns them all."""
    cohort = Cohort(data)
    slides = max(grouped(cohort.slides("site"), "site").values(), key=len)
    own = make_folder(root / "own")
    (own / "features").symlink_to((data / "features").absolute())
    rows = ((slide.slide_id, slide.patient, slide.task, slide.label) for slide in slides)
    write_table(own / "labels.csv", ("slide_id", "patient_id", "task", "label"), rows)
    with Loopback(root, "--features-from", "any", "--gather", 0, "--set", "rounds=2") as net:
        site = SiteFolder(net.join("site", noise=False))
        for number, task in enumerate(infer_tasks(slides)):
            write_file(file := root / f"{number}.toml", task.to_toml())
            add_task(net.folder, str(file))
            add_cohort(site, task.name, own, "any")
        net.start("coordinator", "site")
        wait_for(lambda: site.registry.progress().release, 3600)
        return len(slides), peak_megabytes(children_of(net.daemons["site"])["worker"])


def main() -> None:
    parser = parser_for(__doc__)
    parser.add_argument("cohort", type=Path)
    parser.add_argument("parts", nargs="*", default=["time", "memory"])
    arguments, megabytes = parser.parse_args(), os.environ.setdefault("FEDSLIDE_MEMORY_MB", str(CACHE_MEGABYTES))
    with tempfile.TemporaryDirectory() as folder:
        for number, data in enumerate((arguments.cohort, multiplied(Cohort(arguments.cohort), Path(folder)))):
            out = make_folder(Path(folder, str(number)))
            if "time" in arguments.parts:
                started = time.process_time()
                results = simulate("auto", out, data=data, folds=[0], figures=False, synthetic=bool(number))
                print(f"{results.slides} slides: {time.process_time() - started:.0f} CPU s", flush=True)
            if "memory" in arguments.parts:
                slides, peak = site_alone(data, out)
                print(f"A site of {slides} slides: {peak:.0f} MB, with a cache of {megabytes} MB", flush=True)


if __name__ == "__main__":
    main()
