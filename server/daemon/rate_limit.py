"""A token bucket for each caller."""

import time

from cachetools import LRUCache

CALLERS_REMEMBERED = 10_000


class RateLimit:
    def __init__(self, per_second: float, burst: float) -> None:
        self._per_second, self._burst = per_second, burst
        self._buckets: LRUCache[str, tuple[float, float]] = LRUCache(CALLERS_REMEMBERED)

    def allows(self, caller: str) -> bool:
        now = time.monotonic()
        tokens, then = self._buckets.get(caller, (self._burst, now))
        tokens = min(self._burst, tokens + (now - then) * self._per_second)
        self._buckets[caller] = tokens - (tokens >= 1), now
        return tokens >= 1
