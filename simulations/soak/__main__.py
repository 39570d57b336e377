"""Three sites learn five synthetic tasks through seeded faults, with no help but a restart of a daemon that has ended.

    python -m fedslide.simulations.soak [--no-noise] [--faults 50] [--seed 0] [--keep DIR]

Linux only.
"""

import random
import sys
import tempfile
import time
from pathlib import Path

from fedslide.common.tasks.task import built_in_tasks
from fedslide.simulations.benchmarks.harness import parser_for
from fedslide.simulations.soak.faults import KINDS, draw_faults
from fedslide.simulations.soak.run import soak

SITES, TASKS, ROUNDS, LONGEST_STALL = ("North", "South", "West"), ("nsclc", "rcc", "brca", "esca", "cesc"), 8, 40


def main() -> None:
    parser = parser_for(__doc__)
    parser.add_argument("--no-noise", action="store_true", help="every site chooses --epsilon none")
    parser.add_argument("--faults", type=int, default=50)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument(
        "--keep", type=Path, metavar="DIR", help="a new folder to keep the daemons' folders and logs in"
    )
    arguments, started = parser.parse_args(), time.monotonic()
    faults = draw_faults(KINDS, arguments.faults, SITES, LONGEST_STALL, random.Random(arguments.seed))

    def tell(text: str) -> None:
        print(f"{time.monotonic() - started:5.0f} s  {text}", flush=True)

    with tempfile.TemporaryDirectory() as folder:
        wrong = soak(
            (arguments.keep or Path(folder)).absolute(),
            SITES,
            [built_in_tasks()[name] for name in TASKS],
            ROUNDS,
            faults,
            tell,
            noise=not arguments.no_noise,
        )
    held = "the last is the undisturbed run's" if arguments.no_noise else "no batch is lost, and no budget overspent"
    tell(f"FAILED: {'; '.join(wrong)}." if wrong else f"Every release opens, {held}.")
    sys.exit(bool(wrong))


if __name__ == "__main__":
    main()
