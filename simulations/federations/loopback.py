"""A real federation on this machine's loopback, driven by the documented commands. For tests and benchmarks."""

import json
import os
import re
import subprocess
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, Self, TypeVar

from fedslide.common.daemon.supervisor import free_port

T = TypeVar("T")


def wait_for(condition: Callable[[], T | None], seconds: float = 180) -> T:
    deadline = time.monotonic() + seconds
    while not (found := condition()):
        if time.monotonic() > deadline:
            raise TimeoutError(f"still false after {seconds} s: {condition}")
        time.sleep(0.1)
    return found


def children_of(daemon: subprocess.Popen[bytes]) -> dict[str, int]:
    """The process ids of a daemon's children, by the last part of their module's name. Linux only."""
    found = {}
    for pid in Path(f"/proc/{daemon.pid}/task/{daemon.pid}/children").read_text().split():
        with suppress(OSError):  # It has just ended.
            if module := re.search(r"daemon\.(\w+)", Path(f"/proc/{pid}/cmdline").read_text()):
                found[module[1]] = int(pid)
    return found


class Loopback:
    """Daemons are known by their folders' names. Each one's output goes to `<name>.log`."""

    def __init__(self, root: Path, *init_options: object, launcher: Sequence[str] = ()) -> None:
        self.run_options: dict[str, Sequence[str]] = {}
        self.root, self.folder, self.port = root, root / "coordinator", free_port()
        self.daemons: dict[str, subprocess.Popen[bytes]] = {}
        self._program = [*launcher, sys.executable, "-m", "fedslide"]
        # The sites' counters of spending go when their folders do.
        self._environment = {"XDG_STATE_HOME": str(root / "counters")}
        self.command("coordinator", "init", self.folder, "--address", f"127.0.0.1:{self.port}", *init_options)

    def command(self, *arguments: object) -> str:
        done = subprocess.run(
            [*self._program, *map(str, arguments)], capture_output=True, text=True, env=os.environ | self._environment
        )
        if done.returncode:
            raise RuntimeError(f"{arguments[:2]} ended with status {done.returncode}: {done.stdout}{done.stderr}")
        return done.stdout

    def join(self, name: str, admit: bool = True, noise: bool = True) -> Path:
        site, policy = self.root / name, () if noise else ("--epsilon", "none")
        self.command("site", "init", site, "--invitation", self.folder / "invitation.toml", "--name", name, *policy)
        if admit:
            self.command("coordinator", "admit", self.folder, site / "request.toml")
        return site

    def start(self, *names: str, environment: Mapping[str, str] = {}) -> None:
        for name in names:
            with (self.root / f"{name}.log").open("ab") as log:
                command = [*self._program, _side(name), "run", str(self.root / name), *self.run_options.get(name, ())]
                self.daemons[name] = subprocess.Popen(
                    command, stdout=log, stderr=log, env={**os.environ, **self._environment, **environment}
                )

    def stop(self, *names: str) -> list[int]:
        stopping = [self.daemons.pop(name) for name in names]
        for daemon in stopping:
            daemon.terminate()
        return [daemon.wait(30) for daemon in stopping]

    def status(self, name: str = "coordinator") -> Any:
        return json.loads(self.command(_side(name), "status", self.root / name, "--json"))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.stop(*self.daemons)


def _side(name: str) -> str:
    return name if name == "coordinator" else "site"
