"""Progress on standard error. It is silent unless the command line has switched it on."""

import time
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import TypeVar

from rich.console import Console
from rich.markup import escape
from rich.progress import Progress, TimeElapsedColumn

T = TypeVar("T")
SECONDS_BETWEEN_LINES = 5
console = Console(stderr=True, quiet=True, highlight=False, soft_wrap=True)


def say(text: str) -> None:
    console.print(escape(text), emoji=False)


@contextmanager
def progress(description: str, total: float) -> Iterator[Callable[[float], None]]:
    """Yield a function that counts work done: a bar on a terminal, and now and then a line in a log."""
    columns = (*Progress.get_default_columns(), TimeElapsedColumn())
    with Progress(*columns, console=console, transient=True, disable=not console.is_terminal) as bar:
        job = bar.add_task(escape(description), total=total)
        started = last_line = time.monotonic()

        def advance(amount: float) -> None:
            nonlocal last_line
            bar.advance(job, amount)
            if not console.is_terminal and time.monotonic() - last_line > SECONDS_BETWEEN_LINES:
                last_line = time.monotonic()
                done = max(bar.tasks[0].percentage, 1e-3)
                left = timedelta(seconds=round((last_line - started) * (100 - done) / done))
                say(f"{description}: {done:.0f}%, about {left} left")

        yield advance


def tracked(items: Collection[T], description: str) -> Iterator[T]:
    with progress(description, len(items)) as advance:
        for item in items:
            yield item
            advance(1)
