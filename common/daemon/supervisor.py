"""Keeping a daemon's processes running, and stopping them all together."""

import ctypes
import logging
import os
import re
import signal
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from importlib.metadata import entry_points
from pathlib import Path
from typing import IO, NoReturn

from filelock import FileLock, Timeout

from fedslide.common.daemon import health
from fedslide.common.runtime.errors import InputError
from fedslide.common.runtime.proxies import without_proxies

log = logging.getLogger(__name__)
GRACE_SECONDS = 5
LONGEST_PAUSE = 30
PR_SET_PDEATHSIG = 1


@dataclass
class Child:
    name: str
    module: str
    arguments: Sequence[object]
    takes_down: Sequence[str] = ()
    """Children whose state is worthless once this one has ended."""
    talks_outwards: bool = False
    process: subprocess.Popen[bytes] | None = field(default=None, init=False)
    started: float = field(default=0, init=False)
    not_before: float = field(default=0, init=False)
    pause: float = field(default=0.25, init=False)
    crashes: int = field(default=0, init=False)
    """In a row."""
    last_error: str = field(default="", init=False)
    listener: threading.Thread | None = field(default=None, init=False)


def supervise(folder: Path, children: Sequence[Child]) -> None:
    """Run the children until SIGTERM or SIGINT, and start again any that ends."""
    stopping = threading.Event()
    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, lambda *_: stopping.set())
    # Idle threads must sleep, not spin, because the children share the cores.
    shared = {
        "OMP_WAIT_POLICY": "PASSIVE",
        "GLIBC_TUNABLES": "glibc.malloc.hugetlb=1",  # Flower copies each message many times, into fresh pages.
        **os.environ,
        "FLWR_HOME": str(folder / "flower"),
        "FLWR_LOG_LEVEL": "ERROR",
    }
    health.reset(folder)
    try:
        while not stopping.is_set():
            for slot, child in enumerate(children, health.CRASHES):
                if child.process is None and time.monotonic() >= child.not_before:
                    _start(child, shared)
                elif child.process and (status := child.process.poll()) is not None:
                    _ended(child, status)
                    health.note(folder, slot, _trouble(child, status))
                    _stop([other for other in children if other.name in child.takes_down])
                elif child.process and child.crashes and time.monotonic() - child.started > 2 * LONGEST_PAUSE:
                    child.crashes = 0
                    health.note(folder, slot, "")
            stopping.wait(0.1)
    finally:
        _stop(children)


def _start(child: Child, environment: dict[str, str]) -> None:
    if not child.talks_outwards:  # A proxy must never see the traffic between a daemon's own processes.
        environment = without_proxies(environment)
    # -P keeps the working directory off the import path, so that only installed code runs.
    command = [sys.executable, "-P", "-m", child.module, *map(str, child.arguments)]
    child.process = subprocess.Popen(
        command, env=environment, stderr=subprocess.PIPE, start_new_session=True, preexec_fn=_end_with_parent
    )
    child.started, child.last_error = time.monotonic(), ""
    child.listener = threading.Thread(target=_pass_on, args=(child, child.process.stderr), daemon=True)
    child.listener.start()


def _pass_on(child: Child, lines: IO[bytes]) -> None:
    """A child's log goes to the daemon's, and its last error is kept as the cause of any crash."""
    with lines:
        for line in lines:
            with suppress(OSError):  # The log may be on the disk that is full.
                os.write(2, line)
            if found := re.search(r"[\w.]*(Error|Exception)\b.*", line.decode(errors="replace")):
                child.last_error = found[0].strip()


def _end_with_parent() -> None:
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(PR_SET_PDEATHSIG, signal.SIGKILL)


def _ended(child: Child, status: int) -> None:
    steady = status == 0 or time.monotonic() - child.started > 2 * LONGEST_PAUSE
    child.pause = 0.25 if steady else min(2 * child.pause, LONGEST_PAUSE)
    child.process, child.not_before = None, time.monotonic() + child.pause
    child.crashes = child.crashes + 1 if status else 0
    if child.listener:
        child.listener.join(1)
    if status:
        log.warning("The %s ended with status %d, and starts again in %.1f s.", child.name, status, child.pause)


def _trouble(child: Child, status: int) -> str:
    if child.crashes < 2:
        return ""
    killed = "it was killed, as for lack of memory" if status == -signal.SIGKILL else f"it ended with status {status}"
    cause = killed if status < 0 or not child.last_error else child.last_error[:250]
    return health.with_cause(f"The {child.name} has crashed {child.crashes} times in a row: {cause}")


def _stop(children: Sequence[Child]) -> None:
    running = [child.process for child in children if child.process]
    for process in running:
        process.terminate()
    deadline = time.monotonic() + GRACE_SECONDS
    for process in running:
        try:
            process.wait(max(0, deadline - time.monotonic()))
        except subprocess.TimeoutExpired:
            process.kill()
            process.wait()
    for child in children:
        child.process = None


@contextmanager
def only_daemon(folder: Path) -> Iterator[None]:
    os.umask(0o077)
    try:
        # A status command holds the lock for an instant.
        held = FileLock(folder / "daemon.lock", mode=0o600).acquire(timeout=1)
    except Timeout:
        raise InputError(f"A daemon is already running on {folder}. Stop it first.") from None
    with held:
        yield


def daemon_is_running(folder: Path) -> bool:
    try:
        with FileLock(folder / "daemon.lock", mode=0o600).acquire(timeout=0.05):
            return False
    except Timeout:
        return True


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return int(listener.getsockname()[1])


def start_logging() -> None:
    handler = logging.StreamHandler()
    handler.setFormatter(logging.Formatter("%(asctime)s %(message)s", "%Y-%m-%d %H:%M:%S"))
    logging.getLogger("fedslide").addHandler(handler)
    logging.getLogger("fedslide").setLevel(logging.INFO)


def become(script: str, *arguments: object) -> NoReturn:
    """Run one of Flower's commands in this process, wherever pip has put its script."""
    logging.disable(logging.INFO)
    sys.argv = [script, *map(str, arguments)]

    # When one of Flower's threads gives up on a broken link, the others keep the process alive, and deaf.
    def end(error: BaseException | None) -> NoReturn:
        if error and not isinstance(error, SystemExit):
            log.warning("%s has stopped: %r", script, error)
        os._exit(int(bool(error.code)) if isinstance(error, SystemExit) else int(error is not None))

    threading.excepthook = lambda caught: end(caught.exc_value)
    try:
        entry_points(group="console_scripts")[script].load()()
    except BaseException as error:
        end(error)
    end(None)
