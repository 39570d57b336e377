"""Where a site stands with its promise, for its own operator."""

from fedslide.client.batches.records import Batch, Peers, Profile, SentCell, TakenBack
from fedslide.client.cohorts.slide import patients_of
from fedslide.client.privacy.budget import spending
from fedslide.common.daemon.counter import find_counter, is_missing
from fedslide.common.daemon.identity import public_key_of
from fedslide.common.privacy.accountant import epsilon_of
from fedslide.common.storage.records import Record
from fedslide.common.storage.store import Store


class PeerStatus(Record):
    name: str | None
    """None for a pinned one that was not in the newest sum."""
    key: str
    pinned: bool


class Uncovered(Record):
    """What the promise does not cover, because counts or sums left without noise."""

    patients: int
    batches: tuple[int, ...]


def epsilon_spent(store: Store, key: bytes) -> float:
    """The most that any one patient has spent."""
    counter = find_counter(store, public_key_of(key))
    spent = spending(store, *([Store(counter)] if counter.exists() else []))
    return round(epsilon_of(max(spent.values(), default=0)), 4)


def counter_is_missing(store: Store, key: bytes) -> bool:
    return is_missing(store, public_key_of(key))


def peers_of(store: Store) -> tuple[PeerStatus, ...]:
    names, pinned = (store.get(Peers) or Peers()).names, store.require(Profile).pinned
    keys = dict.fromkeys([*names, *pinned])
    return tuple(PeerStatus(name=names.get(key), key=key, pinned=key in pinned) for key in keys)


def uncovered(store: Store) -> Uncovered:
    batches = [*store.all(Batch), *(record.batch for record in store.all(TakenBack))]
    summed = {patient for cell in store.all(SentCell) for patient, _ in cell.members}
    exposed = [batch for batch in batches if not batch.private]
    return Uncovered(
        patients=len(summed.union(*(patients_of(batch.training) for batch in exposed))),
        batches=tuple(sorted(batch.number for batch in exposed)),
    )
