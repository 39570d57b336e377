"""One fold of a cohort, and of ten jittered copies of it: how time and memory grow.

python -m fedslide.simulations.benchmarks.scale COHORT
"""

import os
import sys
import tempfile
import time
from pathlib import Path

import h5py
import numpy as np

from fedslide.client.cohorts.bag_files import read_bag
from fedslide.client.cohorts.cohort import Cohort
from fedslide.common.files import make_folder, write_table
from fedslide.simulations.simulate import simulate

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


def main(cohort: Path) -> None:
    megabytes = os.environ.setdefault("FEDSLIDE_MEMORY_MB", str(CACHE_MEGABYTES))
    with tempfile.TemporaryDirectory() as folder:
        for data in (cohort, multiplied(Cohort(cohort), Path(folder))):
            started = time.process_time()
            results = simulate("auto", folder, data=data, folds=[0], figures=False, synthetic=data != cohort)
            (fold,) = results.methods["fedslide"].folds
            print(
                f"{results.slides} slides: {time.process_time() - started:.0f} CPU s, and {fold.peak_megabytes:.0f} MB "
                f"with a cache of {megabytes} MB",
                flush=True,
            )


if __name__ == "__main__":
    main(Path(sys.argv[1]))
