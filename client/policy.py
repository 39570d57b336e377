"""The site's policy: the one gate that every reply passes before it leaves."""

import hashlib
import time
from collections.abc import Sequence
from dataclasses import dataclass

from flwr.app import RecordDict

from fedslide.client.cohorts.slide import Slide
from fedslide.client.state import Profile
from fedslide.common.messages import Announcement, Assessment, Description, Done, Reply, Tallies, Update, pack
from fedslide.common.records import Record
from fedslide.common.store import Store

MAY_LEAVE = (Announcement, Description, Update, Assessment, Tallies, Done)

Cell = frozenset[tuple[str, str]]
"""The patients, each with a label, that are only ever summed together: a class of a batch, or a validation group."""


def cell_of(slides: Sequence[Slide]) -> Cell:
    return frozenset((slide.patient, slide.label) for slide in slides)


@dataclass(frozen=True)
class Outgoing:
    reply: Reply
    cells: Sequence[Cell] = ()
    """Every set of patients that the reply depends on."""


class PolicyError(Exception):
    pass


class SentCell(Record):
    members: Cell


class AuditEntry(Record):
    time: float
    kind: str
    size: int
    patients: int
    sha256: str


class Gate:
    """Each cell has `min_patients` patients, and is the same as a cell already sent or disjoint from them all.

    Whatever is sent sums whole cells, so no two things sent differ by fewer than `min_patients` patients.
    """

    def __init__(self, store: Store) -> None:
        self._store = store
        self._min_patients = store.require(Profile).min_patients
        self._sent = {record.members for record in store.all(SentCell)}
        self._last_digest = ""

    def let_out(self, outgoing: Outgoing) -> RecordDict:
        kind = type(outgoing.reply)
        if kind not in MAY_LEAVE:
            raise PolicyError(f"a {kind.__name__} may not leave the site")
        if not outgoing.cells and kind in (Description, Update):
            raise PolicyError(f"a {kind.__name__} must name the patients that it sums over")
        new = set(outgoing.cells) - self._sent
        self._check(new)
        if kind is Announcement:  # It holds only counts, and a batch that no stage can take is dissolved again.
            new = set()
        content = pack(outgoing.reply)
        data = content.array_records["record"]["bytes"].data
        digest = hashlib.sha256(data).hexdigest()
        # A waiting batch is announced at every poll. The same bytes again tell nothing new.
        if outgoing.cells and digest != self._last_digest:
            patients = len({patient for cell in outgoing.cells for patient, _ in cell})
            with self._store.transaction():
                for cell in new:
                    self._store.append(SentCell(members=cell))
                entry = AuditEntry(
                    time=time.time(), kind=kind.__name__, size=len(data), patients=patients, sha256=digest
                )
                self._store.append(entry)
            self._sent |= new
            self._last_digest = digest
        return content

    def _check(self, new: set[Cell]) -> None:
        taken = set().union(*self._sent) if new else set()
        for cell in new:
            if len({patient for patient, _ in cell}) < self._min_patients:
                raise PolicyError(f"a sum over fewer than {self._min_patients} patients may not leave the site")
            if not taken.isdisjoint(cell):
                raise PolicyError("a sum that overlaps another one may not leave the site")
            taken |= cell
