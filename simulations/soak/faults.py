"""What can go wrong with a federation's processes, links and disks."""

import os
import random
import resource
import signal
import time
from collections.abc import Sequence
from contextlib import suppress
from itertools import cycle, islice
from pathlib import Path
from typing import NamedTuple

from fedslide.simulations.federations.loopback import Loopback, children_of, wait_for
from fedslide.simulations.soak.relay import Relay

COORDINATOR, SITE = "coordinator", "site"
KINDS = (
    *((COORDINATOR, what) for what in ("supervisor", "superlink", "worker", "gateway", "full disk")),
    *((SITE, what) for what in ("supervisor", "supernode", "worker", "extractor", "home", "full disk")),
    ("link", "cut"),
    ("link", "stall"),
)


class Fault(NamedTuple):
    where: str
    what: str
    seconds: float

    def __str__(self) -> str:
        lasts = self.what in ("full disk", "cut", "stall")
        return (
            f"{self.where}: {self.what} for {self.seconds:.0f} s"
            if lasts
            else f"{self.where}: SIGKILL of the {self.what}"
        )


def draw_faults(
    kinds: Sequence[tuple[str, str]], count: int, sites: Sequence[str], longest: float, rng: random.Random
) -> list[Fault]:
    """Each kind about equally often. A stall may be `longest` seconds, which outlasts a node's own time limit."""
    chosen = rng.sample(list(islice(cycle(kinds), count)), count)
    return [
        Fault(
            rng.choice(sites) if where == SITE else where,
            what,
            rng.uniform(2, longest if what == "stall" else max(3, longest / 4)),
        )
        for where, what in chosen
    ]


def inflict(fault: Fault, net: Loopback, relay: Relay) -> None:
    if fault.what == "cut":
        relay.is_cut = True
        time.sleep(fault.seconds)
        relay.is_cut = False
    elif fault.what == "stall":
        relay.is_flowing.clear()
        time.sleep(fault.seconds)
        relay.is_flowing.set()
    elif fault.what == "full disk":
        _limit_writes(net, fault.where, 0)
        time.sleep(fault.seconds)
        _limit_writes(net, fault.where, resource.RLIM_INFINITY)
    elif fault.what == "supervisor":
        net.daemons[fault.where].kill()
        net.daemons[fault.where].wait()
    else:
        with suppress(ProcessLookupError):
            os.kill(wait_for(lambda: children_of(net.daemons[fault.where]).get(fault.what)), signal.SIGKILL)
    restart_as_systemd_would(net)


def restart_as_systemd_would(net: Loopback) -> None:
    net.start(*[name for name, daemon in net.daemons.items() if daemon.poll() is not None])


def _limit_writes(net: Loopback, name: str, size: int) -> None:
    """Under a file size limit of zero every write fails, as on a full disk, and only this daemon's do."""
    daemon = net.daemons[name]
    resource.prlimit(daemon.pid, resource.RLIMIT_FSIZE, (size, resource.RLIM_INFINITY))
    for pid in Path(f"/proc/{daemon.pid}/task/{daemon.pid}/children").read_text().split():
        with suppress(ProcessLookupError):
            resource.prlimit(int(pid), resource.RLIMIT_FSIZE, (size, resource.RLIM_INFINITY))
