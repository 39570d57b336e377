"""Which sites a stage may use, which it waits for, and whether they are enough."""

import time
from collections.abc import Collection, Iterable

from fedslide.common.storage.store import Store
from fedslide.server.exchange.messenger import Messenger
from fedslide.server.history.records import Hold, Presence

BENCH_SECONDS = 300


class SiteAvailability:
    def __init__(self, store: Store, messenger: Messenger) -> None:
        self._store, self._messenger = store, messenger
        self._missed_since: dict[str, float] = {}
        self._benched: dict[str, tuple[float, str]] = {}

    def bench(self, site: str, reason: str) -> None:
        """Keep a site that failed out of the next stages, so that it cannot hold the others up again and again."""
        self._benched[site] = time.monotonic() + BENCH_SECONDS, reason
        self.give_up(site)

    def benched(self) -> dict[str, str]:
        return {site: reason for site, (until, reason) in self._benched.items() if until > time.monotonic()}

    def set_aside(self) -> set[str]:
        return {hold.site for hold in self._store.all(Hold) if hold.batch is None}

    def give_up(self, site: str) -> None:
        self._keep(self._present() - {site})

    def still_awaited(self, heard: Collection[str]) -> list[str]:
        """The sites that have gone too lately to be given up. A short absence must not change who is in a stage."""
        now, roster = time.monotonic(), self._messenger.roster()
        missing = self._present() - set(heard) - self.set_aside()
        self._missed_since = {site: self._missed_since.get(site, now) for site in missing if site in roster}
        awaited = [
            site
            for site, since in self._missed_since.items()
            if time.monotonic() - since < self._messenger.timing.patience_seconds
        ]
        self._keep({*heard, *awaited})
        return sorted(awaited)

    def has_quorum(self, present: Collection[str], with_batches: Iterable[str]) -> bool:
        """Sites that are revoked or set aside will not come, so they do not count."""
        counted = set(with_batches).intersection(self._messenger.roster()) - self.set_aside()
        return len(counted.intersection(present)) >= self._messenger.timing.quorum * len(counted)

    def _present(self) -> frozenset[str]:
        return (self._store.get(Presence) or Presence()).sites

    def _keep(self, sites: Iterable[str]) -> None:
        if frozenset(sites) != self._present():
            self._store.put(Presence(sites=frozenset(sites)))
