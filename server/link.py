"""Asking sites for things over a Flower `Grid`, and asking again when a site has been away."""

import time
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Generic, NamedTuple, Protocol, TypeVar

from flwr.app import Message
from flwr.serverapp import Grid
from safetensors import SafetensorError

from fedslide.common.messages import Fault, Reply, Request, pack, unpack
from fedslide.common.store import Store
from fedslide.server.state import Timing, report

R = TypeVar("R", bound=Reply)
Screen = Callable[[str, R], None]
"""Raises ValueError for a reply that must not be used."""
# A message can be lost in a broken connection while its site stays online. Repeating one does no harm.
FIRST_REPEAT_SECONDS = 600.0
MOST_RESTARTS = 3
NO_ANSWER = "did not answer in time"
FAULTS = {Fault.SITE: "failed, and its own status says why", Fault.POLICY: "refused under its policy"}


class Connection(NamedTuple):
    node_id: int
    since: str
    """It changes when the node has restarted, and so has forgotten what it was asked."""


class Roster(Protocol):
    def __call__(self) -> Mapping[str, Connection | None]:
        """Every admitted site, with its connection if it is online."""


class SitesLostError(Exception):
    def __init__(self, reasons: Mapping[str, str]) -> None:
        super().__init__("; ".join(f"{site} {reason}" for site, reason in reasons.items()))
        self.reasons = reasons


@dataclass
class Heard(Generic[R]):
    replies: dict[str, R]
    """In order of site name, so that sums do not depend on who answered first."""
    lost: dict[str, str]


@dataclass
class _Errand:
    last_seen: float
    sent_on: Connection | None = None
    connections: int = 0
    due: float = 0
    interval: float = FIRST_REPEAT_SECONDS


class Link:
    def __init__(self, grid: Grid, roster: Roster, store: Store) -> None:
        self._grid, self._roster, self._store = grid, roster, store
        self._timing = store.get(Timing) or Timing()

    def connected(self) -> list[str]:
        return sorted(site for site, connection in self._roster().items() if connection)

    def ask(self, requests: Mapping[str, Request], kind: type[R], screen: Screen[R] | None = None) -> dict[str, R]:
        """Every site's reply, unless one of them is lost."""
        heard = self._exchange(requests, kind, screen, None)
        if heard.lost:
            raise SitesLostError(heard.lost)
        return heard.replies

    def canvass(self, sites: Iterable[str], request: Request, kind: type[R], seconds: float) -> Heard[R]:
        """The replies that come in time, from sites that are online now."""
        return self._exchange(dict.fromkeys(sites, request), kind, None, seconds)

    def _exchange(
        self, requests: Mapping[str, Request], kind: type[R], screen: Screen[R] | None, seconds: float | None
    ) -> Heard[R]:
        started = time.monotonic()
        contents = {key: pack(request) for key, request in {id(r): r for r in requests.values()}.items()}
        errands = {site: _Errand(started) for site in sorted(requests)}
        sent: dict[str, str] = {}
        heard: Heard[R] = Heard({}, {})
        while errands and (seconds or not heard.lost):
            now, roster = time.monotonic(), self._roster()
            outgoing = {}
            for site, errand in errands.items():
                connection = roster.get(site)
                if site not in roster:
                    heard.lost[site] = "was revoked"
                elif seconds and (not connection or now - started > seconds):
                    heard.lost[site] = NO_ANSWER
                elif not connection:
                    if now - errand.last_seen > self._timing.patience_seconds:
                        heard.lost[site] = f"was away for over {self._timing.patience_seconds:g} s"
                elif now - started > self._timing.answer_seconds:
                    heard.lost[site] = f"worked on one request for over {self._timing.answer_seconds:g} s"
                elif errand.connections > MOST_RESTARTS and connection != errand.sent_on:
                    heard.lost[site] = "restarted again and again on one request"
                else:
                    errand.last_seen = now
                    errand.connections += connection != errand.sent_on
                    if connection != errand.sent_on or now > errand.due:
                        errand.sent_on, errand.due, errand.interval = (
                            connection,
                            now + errand.interval,
                            2 * errand.interval,
                        )
                        request = requests[site]
                        outgoing[site] = Message(
                            contents[id(request)], connection.node_id, request.message_type, ttl=seconds
                        )
            if outgoing:
                sent.update(zip(self._grid.push_messages(list(outgoing.values())), outgoing, strict=False))
            for message in self._grid.pull_messages(list(filter(None, sent))) if sent else ():
                site = sent.pop(message.metadata.reply_to_message_id)
                if site in heard.replies:  # The answer to a repeat.
                    continue
                if message.has_error() and message.error.code not in FAULTS:  # Flower's own: it did not arrive.
                    errands[site].due = now + 1
                else:
                    _take(site, message, kind, screen, heard)
            errands = {site: e for site, e in errands.items() if site not in heard.replies and site not in heard.lost}
            sent = {key: site for key, site in sent.items() if site in errands}
            connected = tuple(sorted(site for site, connection in roster.items() if connection))
            report(self._store, connected=connected, awaited=tuple(errands) if now - started > 2 else ())
            if errands:
                time.sleep(min(0.02 + (now - started) / 20, 0.5))
        return Heard(dict(sorted(heard.replies.items())), heard.lost)


def _take(site: str, message: Message, kind: type[R], screen: Screen[R] | None, heard: Heard[R]) -> None:
    if message.has_error():
        heard.lost[site] = FAULTS[Fault(message.error.code)]
        return
    try:
        reply = unpack(message, kind)
    except (ValueError, KeyError, TypeError, SafetensorError):
        heard.lost[site] = f"sent a malformed {kind.__name__}"
        return
    try:
        if screen:
            screen(site, reply)
        heard.replies[site] = reply
    except ValueError as error:
        heard.lost[site] = f"sent an unusable {kind.__name__}: {error}"
