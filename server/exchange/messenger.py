"""Asking sites for things over a Flower `Grid`, and asking again when a site has been away or has failed."""

import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from enum import Enum, auto
from typing import Generic, NamedTuple, Protocol, TypeVar

from flwr.app import Message
from flwr.serverapp import Grid

from fedslide.common.exchange.messages import Fault, Reply, Request, pack, payload, unpack
from fedslide.common.storage.store import Store
from fedslide.server.history.records import Timing, open_stage, report

R = TypeVar("R", bound=Reply)
Screen = Callable[[str, R], None]
"""Raises ValueError for a reply that must not be used."""
MOST_RESTARTS = 3


class Cause(Enum):
    AWAY = auto()
    FAILED = auto()
    UNUSABLE = auto()
    CHANGED = auto()
    """Its operator has changed something that the stage was planned on."""
    STALE_KEY = auto()


class Loss(NamedTuple):
    cause: Cause
    reason: str


FAULTS = {
    Fault.SITE: Loss(Cause.FAILED, "failed, and its own status says why"),
    Fault.POLICY: Loss(Cause.FAILED, "refused under its policy"),
    Fault.UNUSABLE: Loss(Cause.FAILED, "found the coordinator's message unusable, and its own status says why"),
    Fault.TAKEN_BACK: Loss(Cause.CHANGED, "has taken back a batch"),
    Fault.NEEDS_NOISE: Loss(Cause.CHANGED, "sends nothing without noise"),
    Fault.STALE_KEY: Loss(Cause.STALE_KEY, "has restarted, and has a new key"),
}


class Connection(NamedTuple):
    node_id: int
    since: str
    """It changes when the node has restarted, and so has forgotten what it was asked."""


class Roster(Protocol):
    def __call__(self) -> Mapping[str, Connection | None]:
        """Every admitted site, with its connection if it is online."""


class SitesLostError(Exception):
    def __init__(self, losses: Mapping[str, Loss]) -> None:
        super().__init__("; ".join(f"{site} {loss.reason}" for site, loss in losses.items()))
        self.losses = losses


class CancelledError(Exception):
    """A withdrawal or a rollback has ended the stage."""


@dataclass
class Heard(Generic[R]):
    replies: dict[str, R]
    """In order of site name, so that sums do not depend on who answered first."""
    lost: dict[str, Loss]


@dataclass
class _Errand:
    last_seen: float
    interval: float
    """A message can be lost in a broken connection while its site stays online. Repeating one does no harm."""
    sent_on: Connection | None = None
    connections: int = 0
    due: float = 0
    failing_since: float | None = None


class Messenger:
    def __init__(self, grid: Grid, roster: Roster, store: Store) -> None:
        self._grid, self.roster, self._store = grid, roster, store
        self.timing = store.get(Timing) or Timing()
        self._unanswered: dict[str, int] = {}
        """The size of each request whose reply has not been collected. Until it is, the SuperLink holds both."""

    @property
    def stranded_bytes(self) -> int:
        return sum(self._unanswered.values())

    def connected(self) -> list[str]:
        return sorted(site for site, connection in self.roster().items() if connection)

    def ask(self, requests: Mapping[str, Request], kind: type[R], screen: Screen[R] | None = None) -> dict[str, R]:
        """Every site's reply, unless one of them is lost."""
        heard = self._exchange(requests, kind, screen, None)
        if heard.lost:
            raise SitesLostError(heard.lost)
        return heard.replies

    def canvass(self, requests: Mapping[str, Request], kind: type[R], seconds: float) -> Heard[R]:
        """The replies that come in time and at the first try, from sites that are online now."""
        return self._exchange(requests, kind, None, seconds)

    def _exchange(
        self, requests: Mapping[str, Request], kind: type[R], screen: Screen[R] | None, seconds: float | None
    ) -> Heard[R]:
        started, stage = time.monotonic(), open_stage(self._store)
        contents = {key: pack(request) for key, request in {id(r): r for r in requests.values()}.items()}
        errands = {site: _Errand(started, max(self.timing.patience_seconds / 8, 5)) for site in sorted(requests)}
        sent: dict[str, str] = {}
        heard: Heard[R] = Heard({}, {})
        self._pull(list(self._unanswered))  # Late answers, and those to repeats, are of no more use.
        while errands and (seconds or not heard.lost):
            now, roster, outgoing = time.monotonic(), self.roster(), {}
            for site, errand in errands.items():
                if loss := self._given_up(site, errand, roster, now - started, seconds):
                    heard.lost[site] = loss
                elif connection := roster[site]:
                    errand.last_seen = now
                    errand.connections += connection != errand.sent_on
                    if connection != errand.sent_on or now > errand.due:
                        errand.sent_on, errand.due = connection, now + errand.interval
                        errand.interval *= 1.5
                        request = requests[site]
                        outgoing[site] = Message(
                            contents[id(request)], connection.node_id, request.message_type, ttl=seconds
                        )
            if outgoing:
                for key, site in zip(self._grid.push_messages(list(outgoing.values())), outgoing, strict=False):
                    if key:
                        sent[key], self._unanswered[key] = site, len(payload(outgoing[site].content))
            for message in self._pull(list(sent)):
                site = sent.pop(message.metadata.reply_to_message_id)
                if site in heard.replies:  # The answer to a repeat.
                    continue
                if not message.has_error():
                    _take(site, message, kind, screen, heard)
                elif loss := self._after_error(errands[site], message.error.code, patient=not seconds):
                    heard.lost[site] = loss
            errands = {site: e for site, e in errands.items() if site not in heard.replies and site not in heard.lost}
            sent = {key: site for key, site in sent.items() if site in errands}
            connected = tuple(sorted(site for site, connection in roster.items() if connection))
            report(self._store, connected=connected, awaited=tuple(errands) if now - started > 2 else ())
            if errands:
                if open_stage(self._store) != stage:
                    raise CancelledError
                time.sleep(min(0.02 + (now - started) / 20, 0.5))
        return Heard(dict(sorted(heard.replies.items())), heard.lost)

    def _pull(self, keys: list[str]) -> list[Message]:
        replies = list(self._grid.pull_messages(keys)) if keys else []
        for reply in replies:
            self._unanswered.pop(reply.metadata.reply_to_message_id, None)
        return replies

    def _given_up(
        self, site: str, errand: _Errand, roster: Mapping[str, Connection | None], waited: float, seconds: float | None
    ) -> Loss | None:
        patience = self.timing.patience_seconds
        if site not in roster:
            return Loss(Cause.AWAY, "was revoked")
        if seconds:
            return Loss(Cause.AWAY, "did not answer in time") if not roster[site] or waited > seconds else None
        if not roster[site]:
            return (
                Loss(Cause.AWAY, f"was away for over {patience:g} s")
                if time.monotonic() - errand.last_seen > patience
                else None
            )
        if waited > self.timing.answer_seconds:
            return Loss(Cause.FAILED, f"worked on one request for over {self.timing.answer_seconds:g} s")
        if errand.connections > MOST_RESTARTS and roster[site] != errand.sent_on and waited > patience:
            return Loss(Cause.FAILED, "restarted again and again on one request")
        return None

    def _after_error(self, errand: _Errand, code: int, patient: bool) -> Loss | None:
        """Flower's own codes mean that the message did not arrive. A site's failure, such as a full disk, may pass."""
        now = time.monotonic()
        errand.due, errand.interval = now + 1, errand.interval / 1.5
        if code not in FAULTS:
            return None
        if code == Fault.SITE and patient:
            errand.failing_since = errand.failing_since or now
            errand.due += (now - errand.failing_since) / 4
            if errand.due - errand.failing_since < self.timing.patience_seconds:
                return None
        return FAULTS[Fault(code)]


def _take(site: str, message: Message, kind: type[R], screen: Screen[R] | None, heard: Heard[R]) -> None:
    try:
        reply = unpack(message, kind)
        if screen:
            screen(site, reply)
        heard.replies[site] = reply
    except (ValueError, ArithmeticError, RuntimeError) as error:
        heard.lost[site] = Loss(Cause.UNUSABLE, f"sent an unusable {kind.__name__}: {error}")
