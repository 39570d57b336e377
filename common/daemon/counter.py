"""A small store outside a daemon's folder. A folder cannot tell that it is an old copy, and its counter can."""

import os
from pathlib import Path

from fedslide.common.daemon.identity import fingerprint
from fedslide.common.storage.files import make_folder
from fedslide.common.storage.records import Record
from fedslide.common.storage.store import Store


class CounterPlace(Record):
    path: Path


def find_counter(store: Store, owner: str) -> Path:
    """Where the folder last had it, or else this machine's usual place. `owner` is a public key or a certificate."""
    place = store.get(CounterPlace)
    if place and os.access(place.path, os.F_OK):
        return place.path
    root = Path(os.environ.get("XDG_STATE_HOME") or Path.home() / ".local" / "state").absolute()
    return root / "fedslide" / f"{fingerprint(owner)}.db"


def is_missing(store: Store, owner: str) -> bool:
    return store.has(CounterPlace) and not os.access(find_counter(store, owner), os.F_OK)


def open_counter(store: Store, owner: str) -> Store:
    """It is made if need be."""
    path = find_counter(store, owner)
    make_folder(path.parent, 0o700)
    counter = Store(path)
    if store.get(CounterPlace) != CounterPlace(path=path):
        store.put(CounterPlace(path=path))
    return counter
