"""The site's policy: the one gate that every reply passes before it leaves."""

import hashlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from flwr.app import RecordDict

from fedslide.client.batches.records import Cell, Profile, SentCell
from fedslide.client.batches.resending import Resending, patients_in
from fedslide.client.privacy import audit
from fedslide.client.privacy.noising import Noiser, Parts
from fedslide.common.exchange.messages import Announcement, Collect, Done, Key, Masked, Reply, Subtotals, pack, payload
from fedslide.common.privacy.accountant import epsilon_of
from fedslide.common.storage.store import Store
from fedslide.common.sums.protocol import AnySum, Subtotal

MAY_LEAVE = (Announcement, Subtotals, Key, Done)


@dataclass(frozen=True)
class Outgoing:
    reply: Reply
    cells: Sequence[Cell] = ()
    """Every set of patients that the reply depends on."""
    sums: Sequence[AnySum[Any]] = ()


@dataclass(frozen=True)
class ToNoise:
    request: Collect
    parts: Callable[[], Parts]


class PolicyError(Exception):
    pass


class NeedsNoiseError(PolicyError):
    def __init__(self) -> None:
        super().__init__("nothing about this site's patients may leave without noise")


class Gate:
    """Where the site has a budget, all that depends on patients leaves through the noiser.

    Where it has none, each cell has `min_patients` patients, and is the same as a cell already sent or disjoint from
    them all. Whatever is sent sums whole cells, so no two things sent differ by fewer than `min_patients` patients.
    Only a cell with patients who were taken back may overlap another, and then not nearly all of it.
    """

    def __init__(self, store: Store, identity: bytes, seed: int | None = None) -> None:
        self._store, self.noiser = store, Noiser(store, identity, seed)
        self._min_patients = store.require(Profile).min_patients
        self._sent = {record.members for record in store.all(SentCell)}
        self._last_announcement = ""

    @property
    def is_private(self) -> bool:
        """The operator may change it at any moment."""
        return self._store.require(Profile).epsilon is not None

    def let_out(self, outgoing: Outgoing | ToNoise) -> RecordDict:
        return self._noised(outgoing) if isinstance(outgoing, ToNoise) else self._plain(outgoing)

    def _noised(self, outgoing: ToNoise) -> RecordDict:
        def record(reply: Masked, patients: int, spent: float) -> None:
            kind = f"{outgoing.request.sums[0].audited_as}, noised"
            audit.record(self._store, kind, reply.to_bytes(), patients, round(epsilon_of(spent), 4))

        return pack(self.noiser.reply(outgoing.request, outgoing.parts, record))

    def _plain(self, outgoing: Outgoing) -> RecordDict:
        kind = type(outgoing.reply)
        if kind not in MAY_LEAVE:
            raise PolicyError(f"a {kind.__name__} may not leave the site")
        reply = outgoing.reply
        has_counts = isinstance(reply, Announcement) and any(offer.patients for offer in reply.offers)
        if self.is_private and (has_counts or kind is Subtotals):
            raise NeedsNoiseError
        subtotals = [subtotal for own in reply.of_sums for subtotal in own] if isinstance(reply, Subtotals) else []
        if not outgoing.cells and any(not isinstance(each, Subtotal) or each.total.any() for each in subtotals):
            raise PolicyError("a sum must name the patients that it is over")
        new = set(outgoing.cells) - self._sent
        self._check(new)
        if kind is Announcement:  # It holds only counts, and a batch that no stage can take is dissolved again.
            new = set()
        content = pack(outgoing.reply)
        data = payload(content)
        digest = hashlib.sha256(data).hexdigest()
        # Polls come every few seconds, and the same answer again tells nothing new.
        if kind not in (Done, Key) and digest != self._last_announcement:
            with self._store.transaction():
                for cell in new:
                    self._store.append(SentCell(members=cell))
                audit.record(
                    self._store,
                    ", ".join(sorted({wanted.audited_as for wanted in outgoing.sums})) or kind.__name__,
                    data,
                    len(frozenset().union(*map(patients_in, outgoing.cells))),
                )
            self._sent |= new
            self._last_announcement = digest if kind is Announcement else self._last_announcement
        return content

    def _check(self, new: set[Cell]) -> None:
        if not new:
            return
        resending = Resending(self._store, self._min_patients)
        taken = set().union(*(cell for cell in self._sent if resending.patients.isdisjoint(patients_in(cell))))
        for cell in new:
            if len(patients_in(cell)) < self._min_patients:
                raise PolicyError(f"a sum over fewer than {self._min_patients} patients may not leave the site")
            if not taken.isdisjoint(cell) or resending.too_close(patients_in(cell)):
                raise PolicyError("a sum that overlaps another one may not leave the site")
            taken |= cell
