"""Running trials side by side, each in a process of its own."""

import threading
from collections.abc import Iterator, Sequence
from multiprocessing.connection import Connection, Pipe

from joblib import Parallel, delayed

from fedslide.common.devices import usable_cores
from fedslide.common.progress import progress
from fedslide.simulations.trial import Outcome, Trial, run_trial

MAX_DEFAULT_JOBS = 8


def run_trials(trials: Sequence[Trial], jobs: int | None = None) -> Iterator[tuple[int, Outcome]]:
    """Each trial's index and outcome, as they come. joblib shares out the cores, and needs no `__main__` guard."""
    if jobs is None:
        jobs = 1 if trials[0].device.type == "cuda" else min(usable_cores(), MAX_DEFAULT_JOBS)
    receiver, sender = Pipe(duplex=False)
    with receiver, sender, progress("Training", len(trials)) as advance:

        def follow() -> None:
            while (fraction := receiver.recv()) is not None:
                advance(fraction)

        follower = threading.Thread(target=follow, daemon=True)
        follower.start()
        try:
            pool = Parallel(min(jobs, len(trials)), return_as="generator_unordered", batch_size=1)
            yield from pool(delayed(_run)(index, trial, sender) for index, trial in enumerate(trials))
        finally:
            sender.send(None)
            follower.join()


def _run(index: int, trial: Trial, sender: Connection) -> tuple[int, Outcome]:
    return index, run_trial(trial, sender.send)
