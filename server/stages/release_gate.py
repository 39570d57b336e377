"""Whether a candidate is clearly worse than the last release on a task that both know."""

from collections import defaultdict
from collections.abc import Sequence

from fedslide.common.release.calibration import added_up
from fedslide.common.sums.protocol import Subtotal
from fedslide.common.sums.validation import Tally

# Every old task is tested at every stage, for years, so chance alone must pass this very seldom.
STANDARD_ERRORS = 3
LEAST_DROP = 0.05


def regressions(tallies: Sequence[Subtotal]) -> list[str]:
    """McNemar's test on each task's own validation groups. A task without any neither passes nor blocks."""
    by_task = defaultdict(list)
    for tally in tallies:
        by_task[tally.task].append(tally)
    found = []
    for task, own in by_task.items():
        lost, gained = map(float, Tally.of(added_up(own))[-2:])
        patients = sum(tally.patients for tally in own)
        found += [] if task is None else regression(task, lost, gained, patients)
    return found


def regression(task: str, lost: float, gained: float, patients: float, noise: float = 0) -> list[str]:
    """`noise` is the standard deviation on each of the first two counts. Under it a false alarm costs budget too."""
    gained = max(gained, 0)
    error = (max(lost + gained, 0) + 2 * noise**2) ** 0.5 + noise / 3
    if lost - gained <= max(STANDARD_ERRORS * error, LEAST_DROP * patients):
        return []
    return [f"on {task} it lost {lost:.0f} and gained {gained:.0f} of {patients:.0f} validation patients"]
