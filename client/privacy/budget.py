"""What each patient has spent. A folder cannot tell that it is an old copy, so a counter outside it has the same."""

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cache, cached_property
from pathlib import Path

from cryptography.hazmat.primitives import hashes, hmac

from fedslide.client.cohorts.slide import Slide
from fedslide.common.daemon.identity import public_key_of
from fedslide.common.exchange.joining import fingerprint
from fedslide.common.runtime.errors import InputError
from fedslide.common.storage.files import make_folder
from fedslide.common.storage.records import Record
from fedslide.common.storage.store import Store


class Spending(Record):
    by_account: dict[str, float] = {}
    """An account is a keyed hash of a patient's id or of one of their bags, so neither a new id nor a new slide
    brings a new budget."""


class CounterPlace(Record):
    path: Path


def usual_counter(key: bytes) -> Path:
    root = Path(os.environ.get("XDG_STATE_HOME") or Path.home() / ".local" / "state").absolute()
    return root / "fedslide" / f"{fingerprint(public_key_of(key))}.db"


def find_counter(store: Store, key: bytes) -> Path:
    """Where the folder last had it or, if it has been moved with the folder, in this machine's usual place."""
    place = store.get(CounterPlace)
    return place.path if place and os.access(place.path, os.F_OK) else usual_counter(key)


def open_counter(store: Store, key: bytes, may_be_new: bool = False) -> Store:
    path, place = find_counter(store, key), store.get(CounterPlace)
    if place and not (path.exists() or may_be_new):
        raise InputError(
            f"This site's counter of privacy spending is missing from {place.path}. Put it back, or in {path.parent}. "
            "If it is lost and this folder is the newest copy, run `fedslide site policy DIR --new-counter`."
        )
    make_folder(path.parent, 0o700)
    counter = Store(path)
    if place != CounterPlace(path=path):
        store.put(CounterPlace(path=path))
    return counter


def spending(*stores: Store) -> dict[str, float]:
    """Each account's, from whichever store is ahead."""
    first, *others = ((store.get(Spending) or Spending()).by_account for store in stores)
    for other in others:
        first = first | {account: spent for account, spent in other.items() if spent > first.get(account, 0)}
    return first


class Accounts:
    """Some slides' patients, numbered, and what each has spent. Ids that share a bag are one patient."""

    def __init__(self, slides: Sequence[tuple[str, str]], spent: dict[str, float]) -> None:
        """`slides` has the two accounts of each."""
        leaders: dict[str, str] = {}

        def leader(account: str) -> str:
            while (above := leaders.setdefault(account, account)) != account:
                account = above
            return account

        for patient, bag in slides:
            leaders[leader(bag)] = leader(patient)
        numbers: dict[str, int] = {}
        self._numbers = {account: numbers.setdefault(leader(account), len(numbers)) for account in list(leaders)}
        self._all, self.owners = spent, [self._numbers[patient] for patient, _ in slides]
        self.spent = [0.0] * len(numbers)
        for account, number in self._numbers.items():
            self.spent[number] = max(self.spent[number], spent.get(account, 0))

    def charge(self, amounts: Sequence[float]) -> None:
        self._all.update({account: self.spent[n] + amounts[n] for account, n in self._numbers.items()})


class Budgets:
    def __init__(self, store: Store, key: bytes, counted_outside: bool) -> None:
        self._store, self._key, self._counted_outside = store, key, counted_outside
        self._account = cache(self._hashed)

    @cached_property
    def _stores(self) -> list[Store]:
        return [self._store, *([open_counter(self._store, self._key)] if self._counted_outside else [])]

    def _hashed(self, kind: str, name: str) -> str:
        keyed = hmac.HMAC(self._key, hashes.SHA256())
        keyed.update(f"{kind} {name}".encode(errors="surrogatepass"))
        return keyed.finalize()[:10].hex()

    @contextmanager
    def accounts(self, slides: Sequence[Slide]) -> Iterator[Accounts]:
        """What is charged inside is stored with the site's other writes there, and in the counter before those."""
        stores = self._stores
        with stores[0].transaction(), stores[-1].transaction():
            spent = spending(*stores)
            yield Accounts([(self._account("id", s.patient), self._account("bag", s.path)) for s in slides], spent)
            for store in stores:
                store.put(Spending.model_construct(by_account=spent))
