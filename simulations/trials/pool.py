"""Running trials side by side, each in a process of its own."""

import tempfile
import threading
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import lru_cache
from itertools import cycle
from multiprocessing.connection import Connection, Pipe
from pathlib import Path

import torch
from filelock import FileLock, Timeout
from joblib import Parallel, delayed

from fedslide.client.cohorts.cache import Cache
from fedslide.common.networks.pace import is_small
from fedslide.common.output.progress import progress
from fedslide.common.runtime.devices import all_devices, suited_to, usable_cores
from fedslide.simulations.trials.trial import Models, Trial, TrialOutcome, run_trial

MAX_DEFAULT_JOBS = 8
GPU_BYTES_OF_A_SMALL_TRIAL = 2 << 30


def devices_for(trials: Sequence[Trial], name: str) -> list[torch.device]:
    """A large network gains from a GPU however few its bags are."""
    if all(is_small(trial.architecture) for trial in trials):
        paths = {slide.path for trial in trials for moment in trial.moments for slide in moment.slides}
        name = suited_to(name, paths)
    return all_devices(name)


def run_trials(
    trials: Sequence[Trial], devices: Sequence[torch.device], jobs: int | None = None
) -> Iterator[tuple[int, TrialOutcome, Models]]:
    """Each trial's index and outcome, as they come. joblib shares out the cores, and needs no `__main__` guard."""
    if not trials:
        return
    jobs = jobs or _default_jobs(trials, devices)
    seats = [devices[seat % len(devices)] for seat in range(min(jobs, len(trials)))]
    receiver, sender = Pipe(duplex=False)
    with receiver, sender, tempfile.TemporaryDirectory() as locks, progress("Training", len(trials)) as advance:

        def follow() -> None:
            while (fraction := receiver.recv()) is not None:
                advance(fraction)

        follower = threading.Thread(target=follow, daemon=True)
        follower.start()
        try:
            pool = Parallel(len(seats), return_as="generator_unordered", batch_size=1)
            yield from pool(delayed(_run)(index, trial, seats, locks, sender) for index, trial in enumerate(trials))
        finally:
            _cache_of.cache_clear()
            sender.send(None)
            follower.join()


def _default_jobs(trials: Sequence[Trial], devices: Sequence[torch.device]) -> int:
    """A large network fills a GPU. A small one leaves it idle between launches, and those of others fit in."""
    if devices[0].type != "cuda":
        return min(usable_cores(), MAX_DEFAULT_JOBS)
    if not all(is_small(trial.architecture) for trial in trials):
        return len(devices)
    memory = min(torch.cuda.get_device_properties(device).total_memory for device in devices)
    each = min(usable_cores() // len(devices), MAX_DEFAULT_JOBS, int(memory) // GPU_BYTES_OF_A_SMALL_TRIAL)
    return max(1, each) * len(devices)


@lru_cache(maxsize=1)
def _cache_of(run: str, neighbours: int) -> Cache:
    """A worker's trials share their bags. The next run's do not, because the files may have changed."""
    return Cache(gpu_users=neighbours)


def _run(
    index: int, trial: Trial, seats: Sequence[torch.device], locks: str, sender: Connection
) -> tuple[int, TrialOutcome, Models]:
    """There are as many seats as workers, so one is free."""
    for seat, device in cycle(enumerate(seats)):
        with suppress(Timeout), FileLock(Path(locks, str(seat)), timeout=0):
            return index, *run_trial(trial, device, _cache_of(locks, seats.count(device)), sender.send)
    raise AssertionError("a pool has at least one seat")
