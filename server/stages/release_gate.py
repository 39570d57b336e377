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
        if task is not None and lost - gained > max(STANDARD_ERRORS * (lost + gained) ** 0.5, LEAST_DROP * patients):
            found.append(f"on {task} it lost {lost:.0f} and gained {gained:.0f} of {patients} validation patients")
    return found
