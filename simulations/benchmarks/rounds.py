"""A round with two sites on loopback, against stock Flower carrying the same weights.

    python -m fedslide.simulations.benchmarks.rounds

Our overhead is a round's time less one site's training, which is timed alone on the cores that it has in the round.
It includes TLS, the gateway, the audit record and the checkpoint. Stock Flower's has none of them.
"""

import json
import os
import signal
import subprocess
import sysconfig
import tempfile
import time
import timeit
from contextlib import ExitStack, suppress
from itertools import pairwise
from pathlib import Path
from statistics import median

import httpx
import tomli_w
import torch

from fedslide.client.cohorts.cache import Cache
from fedslide.client.exchange.site import Site
from fedslide.common.daemon.identity import new_key
from fedslide.common.daemon.state_folder import open_store
from fedslide.common.daemon.supervisor import free_port
from fedslide.common.exchange.flower_private import Control
from fedslide.common.methods.table import METHODS
from fedslide.common.runtime.devices import usable_cores
from fedslide.common.sums.weight_change import WeightChange
from fedslide.common.tasks.task import built_in_tasks
from fedslide.server.history.records import Activity
from fedslide.server.history.tensors import Checkpoint
from fedslide.simulations.federations.loopback import Loopback, wait_for
from fedslide.simulations.synthetic.cohorts import Shape, generate_cohort

ROUNDS = 7
MODELS = {"192-wide regions": (192, 0), "768-wide regions and patches": (768, 16)}


def our_rounds(root: Path, width: int, patches: int) -> tuple[float, float, int]:
    """The seconds of the median round and of the training in it, and the number of weights."""
    settings = ("--set", f"rounds={10 * ROUNDS}", "--set", "min_steps=1", "--set", "stand_ins_per_step=1")
    with Loopback(root, "--features-from", "synthetic", "--gather", 0, *settings) as net:
        store, sites = open_store(net.folder, "coordinator"), ("A", "B")
        for site in sites:
            shape = Shape([site], patients=8, regions=(1, 1), width=width, patches=patches)
            data = generate_cohort(root / f"data-{site}", [built_in_tasks()["nsclc"]], shape)
            net.command(
                "site", "add", net.join(site, noise=False), "nsclc", "--data", data, "--features-from", "synthetic"
            )
        net.start("coordinator", *sites)
        wait_for(lambda: len((store.get(Activity) or Activity()).waiting) == len(sites))
        net.command("coordinator", "add-task", net.folder, "nsclc")
        ends = []
        for number in range(1, ROUNDS):
            wait_for(lambda number=number: store.require(Activity).round >= number)  # type: ignore[misc]
            ends.append(time.perf_counter())
    weights = store.require(Checkpoint, 1).weights
    return median(end - start for start, end in pairwise(ends)), training_seconds(root / "A", weights), len(weights)


def training_seconds(folder: Path, weights: torch.Tensor) -> float:
    site = Site(open_store(folder, "site"), METHODS, Cache(), torch.device("cpu"), new_key(), folder)
    torch.set_num_threads(max(1, usable_cores() // 2))
    return min(
        timeit.repeat(lambda: site.trainer.train(WeightChange(stage=1, round=1, weights=weights)), number=1, repeat=3)
    )


def stock_rounds(root: Path, weights: int) -> float:
    port, out, app = free_port(), root / "stock.json", "fedslide.simulations.benchmarks.stock_app"
    components = {"serverapp": f"{app}:server_app", "clientapp": f"{app}:client_app"}
    config = {"rounds": 4, "weights": weights, "out": str(out)}
    project = {
        "project": {"name": "stock", "version": "1.0.0"},
        "tool": {"flwr": {"app": {"publisher": "fedslide", "components": components, "config": config}}},
    }
    path = f"{sysconfig.get_path('scripts')}{os.pathsep}{os.environ['PATH']}"
    node = ["flower-supernode", "--insecure", "--superlink", f"127.0.0.1:{port}", "--port"]
    with ExitStack() as stack:
        for index, command in enumerate(
            (["flower-superlink", "--insecure", "--port", port], [*node, free_port()], [*node, free_port()])
        ):
            environment = os.environ | {"PATH": path, "FLWR_HOME": str(root / f"flower{index}")}
            quiet = subprocess.DEVNULL
            process = subprocess.Popen(
                list(map(str, command)), env=environment, stdout=quiet, stderr=quiet, start_new_session=True
            )
            stack.enter_context(process)
            stack.callback(os.killpg, process.pid, signal.SIGTERM)

        def start() -> bool:
            with suppress(httpx.TransportError):
                Control(secret=b"", port=port).start_run({"pyproject.toml": tomli_w.dumps(project).encode()})
                return True
            return False

        wait_for(start)
        wait_for(out.exists, 600)
    return float(median(json.loads(out.read_text())[1:]))


def main() -> None:
    for name, (width, patches) in MODELS.items():
        with tempfile.TemporaryDirectory() as folder:
            whole, training, weights = our_rounds(Path(folder), width, patches)
            stock = stock_rounds(Path(folder), weights)
        overhead = whole - training
        print(
            f"{name}, {4 * weights / 1e6:.1f} MB: a round of {whole:.1f} s, of which {overhead:.1f} s is overhead;",
            end=" ",
        )
        print(f"stock Flower {stock:.1f} s, {stock / overhead:.1f}x", flush=True)


if __name__ == "__main__":
    main()
