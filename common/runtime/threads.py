"""Working ahead on threads."""

from collections import deque
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

A = TypeVar("A")
B = TypeVar("B")


def overlapped(
    work: Callable[[A], B], items: Iterable[A], threads: int, setup: Callable[[], object] | None = None
) -> Generator[B, None, None]:
    """`map` on threads, in order, and never far ahead of whoever takes the results."""
    pool = ThreadPoolExecutor(threads, initializer=setup)
    pending: deque[Future[B]] = deque()
    try:
        for item in items:
            pending.append(pool.submit(work, item))
            if len(pending) > threads + threads // 2:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    finally:
        pool.shutdown(cancel_futures=True)
