"""Running trials side by side, each in a process of its own."""

import threading
from collections.abc import Iterator, Sequence
from multiprocessing.connection import Connection, Pipe

from joblib import Parallel, delayed

from fedslide.common.progress import progress
from fedslide.simulations.trial import Outcome, Trial, run_trial


def run_trials(trials: Sequence[Trial], jobs: int) -> Iterator[tuple[Trial, Outcome]]:
    """Outcomes as they come. joblib shares the cores among its workers, and needs no `__main__` guard."""
    receiver, sender = Pipe(duplex=False)
    with receiver, sender, progress("Training", len(trials)) as advance:

        def follow() -> None:
            while (fraction := receiver.recv()) is not None:
                advance(fraction)

        follower = threading.Thread(target=follow, daemon=True)
        follower.start()
        try:
            pool = Parallel(min(jobs, len(trials)), return_as="generator_unordered", batch_size=1)
            for index, outcome in pool(delayed(_run)(index, trial, sender) for index, trial in enumerate(trials)):
                yield trials[index], outcome
        finally:
            sender.send(None)
            follower.join()


def _run(index: int, trial: Trial, sender: Connection) -> tuple[int, Outcome]:
    return index, run_trial(trial, sender.send)
