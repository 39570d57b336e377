"""Each command, the Python API and the daemons, on small and large synthetic cohorts.

    python -m fedslide.simulations.benchmarks.interfaces [COHORT'S NAME | commands]...

Times include start-up. Training is cut to two rounds of at least four steps, so that all the rest shows beside it.
"""

import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import fedslide
from fedslide.client.cohorts.cohort import Cohort
from fedslide.client.daemon.folder import SiteFolder
from fedslide.common.storage.files import make_folder, write_file, write_table
from fedslide.common.tasks.task import Subtype, Task
from fedslide.simulations.benchmarks.extraction import make_slide
from fedslide.simulations.benchmarks.harness import parser_for
from fedslide.simulations.centres.measures import draw_shots
from fedslide.simulations.federations.loopback import Loopback, wait_for
from fedslide.simulations.synthetic.cohorts import Shape, generate_cohort

SHORT = ("--set", "rounds=2", "--set", "min_steps=4")
SHOTS = 5


class Case(NamedTuple):
    tasks: int
    sites: int
    patients: int
    """Of each of a task's two classes, at each site."""
    regions: int
    width: int
    patches: int = 0

    def generate(self, folder: Path) -> list[Task]:
        tasks = [Task(name=f"task{number}", classes={"a": Subtype(), "b": Subtype()}) for number in range(self.tasks)]
        sites, regions = [f"site{number}" for number in range(self.sites)], (self.regions, self.regions)
        generate_cohort(folder, tasks, Shape(sites, self.patients, regions, self.width, self.patches, True))
        return tasks


CASES = {
    "small": Case(tasks=1, sites=2, patients=15, regions=10, width=64),
    "wide": Case(tasks=1, sites=2, patients=12, regions=60, width=1536, patches=16),
    "flat": Case(tasks=1, sites=1, patients=8, regions=20_000, width=1024),
    "slides": Case(tasks=2, sites=4, patients=625, regions=30, width=192),
    "tasks": Case(tasks=30, sites=3, patients=12, regions=20, width=192),
    "sites": Case(tasks=2, sites=50, patients=12, regions=20, width=192),
}


def seconds(work: Callable[[], object]) -> str:
    started = time.perf_counter()
    work()
    return f"{time.perf_counter() - started:.2f} s"


def python(*arguments: object, status: int = 0) -> str:
    """How long it takes and, if that is long, when it first shows progress."""
    started = time.perf_counter()
    command = [sys.executable, *map(str, arguments)]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True) as process:
        assert process.stderr
        said = process.stderr.readline()
        silence = time.perf_counter() - started
        said += process.stderr.read()
    if process.returncode != status:
        raise RuntimeError(f"{arguments} ended with status {process.returncode}: {said}")
    taken = time.perf_counter() - started
    return f"{taken:.2f} s" + (f" (silent for {silence:.0f})" if taken > 5 else "")


def command(*arguments: object, status: int = 0) -> str:
    return python("-m", "fedslide", *arguments, status=status)


def time_case(name: str, case: Case, root: Path) -> None:
    def show(what: str, taken: str) -> None:
        print(f"{name}, {what}: {taken}", flush=True)

    data, few, model = root / "cohort", make_folder(root / "few"), root / "models" / "fedslide-fold0.safetensors"
    task, *_ = case.generate(data)
    (few / "features").symlink_to(data / "features")
    shots = ((slide.slide_id, slide.task, slide.label) for slide in draw_shots(Cohort(data).slides(), SHOTS, 0))
    write_table(few / "labels.csv", ("slide_id", "task", "label"), shots)
    show("simulate", command("simulate", "auto", "--data", data, "--out", root, "--folds", 0, *SHORT))
    show("predict", command("predict", model, data / "features", "--out", root / "answers"))
    show("predict from Python", seconds(lambda: fedslide.predict(model, data / "features")))
    show("evaluate", command("evaluate", model, "--data", data, "--out", root / "scores"))
    show("adapt", command("adapt", model, "--data", few, "--out", root / "adapted"))
    with Loopback(root, "--features-from", "synthetic", "--gather", 0, *SHORT) as net:
        write_file(root / "task.toml", task.to_toml())
        net.command("coordinator", "add-task", net.folder, root / "task.toml")
        site = SiteFolder(net.join("site"))
        show("site add", command("site", "add", site.path, task.name, "--data", data, "--features-from", "synthetic"))
        net.start("coordinator", "site")
        show("daemons, to a release", seconds(lambda: wait_for(lambda: site.registry.progress().release, 3600)))
        show("coordinator status", command("coordinator", "status", net.folder))
        show("site status", command("site", "status", site.path))
        show("site doctor", command("site", "doctor", site.path))
        show("site audit", command("site", "audit", site.path))
        show("export", command("coordinator", "export", net.folder, "--out", root / "release"))
        show("backup", command("coordinator", "backup", net.folder, "--out", root / "copy"))
        show("withdraw", command("coordinator", "withdraw", net.folder, "site"))


def time_commands(root: Path) -> None:
    """Those whose time does not depend on a cohort."""
    lead, site, slide = root / "lead", root / "site", make_slide(root / "slide.svs", 5000, 2000, (1, 4), 0)
    print("import fedslide:", python("-c", "import fedslide"))
    print("a mistyped path:", command("predict", root / "absent", slide, "--out", root, status=2))
    for words in (
        ("--help",),
        ("coordinator", "init", lead, "--address", "127.0.0.1:8443"),
        ("coordinator", "add-task", lead, "nsclc"),
        ("site", "init", site, "--invitation", lead / "invitation.toml", "--name", "site"),
        ("coordinator", "admit", lead, site / "request.toml"),
        ("extract", slide, "--out", root / "bags", "--encoder", "resnet50"),
    ):
        print(f"{' '.join(word for word in words[:2] if isinstance(word, str))}: {command(*words)}", flush=True)


def main() -> None:
    parser = parser_for(__doc__)
    parser.add_argument("parts", nargs="*", default=["commands", *CASES], help=f"commands, {', '.join(CASES)}")
    for part in parser.parse_args().parts:
        with tempfile.TemporaryDirectory() as folder:
            if part == "commands":
                time_commands(Path(folder))
            else:
                time_case(part, CASES[part], Path(folder))


if __name__ == "__main__":
    main()
