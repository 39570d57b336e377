"""Whole commands' CPU seconds, in this version and in a checkout of another.

    git worktree add ../fedslide-0.3.0 bb1c172
    python -m fedslide.simulations.benchmarks.versions ../fedslide-0.3.0 [wide] [long] [--study COHORT]

The two versions run at the same time, each on a core of its own. The wide and the long bags are synthetic, and each
version predicts with the model that it trained. `--study` is a fold of `fedslide simulate tcga6`.
"""

import os
import resource
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import fedslide
from fedslide.simulations.benchmarks.harness import parser_for
from fedslide.simulations.benchmarks.interfaces import CASES, SHORT, Case

WIDE = Case(tasks=1, sites=2, patients=25, regions=40, width=3840)
FOR_THE_LONG = CASES["flat"]._replace(patients=15, regions=100)


def usage(checkout: Path, core: int, folder: Path, arguments: tuple[object, ...]) -> resource.struct_rusage:
    folder.mkdir(exist_ok=True)
    command = ["taskset", "--cpu-list", str(core), sys.executable, "-m", "fedslide", *map(str, arguments)]
    environment = os.environ | {"PYTHONPATH": str(checkout), "CUDA_VISIBLE_DEVICES": ""}
    with (folder / "log.txt").open("w") as log:
        process = subprocess.Popen(command, cwd=folder, env=environment, stdout=log, stderr=log)
        _, status, used = os.wait4(process.pid, 0)
    if status:
        raise RuntimeError((folder / "log.txt").read_text())
    return used


def main() -> None:
    parser = parser_for(__doc__)
    parser.add_argument("checkout", type=Path)
    parser.add_argument("parts", nargs="*", default=["wide", "long"])
    parser.add_argument("--study", metavar="COHORT", type=Path)
    options, cores = parser.parse_args(), sorted(os.sched_getaffinity(0))
    checkouts = Path(fedslide.__file__).parent.parent, options.checkout.resolve()
    with tempfile.TemporaryDirectory() as scratch, ThreadPoolExecutor(2) as pool:
        root = Path(scratch)

        def compare(name: str, *arguments: object) -> None:
            folders = root / "ours", root / "theirs"
            runs = list(pool.map(usage, checkouts, (cores[0], cores[-1]), folders, [arguments] * 2))
            ours, theirs = (run.ru_utime + run.ru_stime for run in runs)
            memory = " against ".join(f"{run.ru_maxrss / 2**20:.1f} GB" for run in runs)
            print(f"{name}: {ours:.1f} against {theirs:.1f} CPU s, {theirs / ours:.2f}x; {memory}", flush=True)

        def simulate(name: str, scenario: str, cohort: Path, *more: object) -> None:
            compare(name, "simulate", scenario, "--data", cohort, "--folds", 0, "--out", cohort.name, *more)

        if options.study:
            simulate("A fold of the study", "tcga6", options.study.resolve())
        if "wide" in options.parts:
            WIDE.generate(root / "wide")
            simulate("statistics on wide bags", "auto", root / "wide", "--method", "statistics")
        if "long" in options.parts:
            FOR_THE_LONG.generate(root / "short")
            CASES["flat"].generate(root / "long")
            simulate("Training the model for the long bags", "auto", root / "short", *SHORT)
            predict = (
                "predict",
                "short/models/fedslide-fold0.safetensors",
                root / "long" / "features",
                "--out",
                "answers",
            )
            compare("predict on long bags", *predict)
            compare("The same without heatmaps", *predict, "--no-heatmaps")


if __name__ == "__main__":
    main()
