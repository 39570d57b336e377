"""What each patient has spent. A folder cannot tell that it is an old copy, so a counter outside it has the same."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cache, cached_property

from cryptography.hazmat.primitives import hashes, hmac

from fedslide.client.cohorts.slide import Slide, patient_key
from fedslide.common.daemon import counter as outside
from fedslide.common.daemon.identity import public_key_of
from fedslide.common.runtime.errors import InputError
from fedslide.common.storage.records import Record
from fedslide.common.storage.store import Store


class Spending(Record):
    by_account: dict[str, float] = {}
    """An account is a keyed hash of a patient's id or of one of their bags, so neither a new id nor a new slide
    brings a new budget."""


def open_counter(store: Store, key: bytes, may_be_new: bool = False) -> Store:
    owner = public_key_of(key)
    if outside.is_missing(store, owner) and not may_be_new:
        raise InputError(
            f"This site's counter of privacy spending is missing from {store.require(outside.CounterPlace).path}. Put "
            f"it back, or at {outside.find_counter(store, owner)}. If it is lost and this folder is the newest copy, "
            "run `fedslide site policy DIR --new-counter`."
        )
    return outside.open_counter(store, owner)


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
        self.account = cache(self._hashed)

    @cached_property
    def counter(self) -> Store:
        """In a simulation, the site's own store."""
        return open_counter(self._store, self._key) if self._counted_outside else self._store

    def _hashed(self, kind: str, name: str) -> str:
        keyed = hmac.HMAC(self._key, hashes.SHA256())
        keyed.update(f"{kind} {patient_key(name) if kind == 'id' else name}".encode(errors="surrogatepass"))
        return keyed.finalize()[:10].hex()

    @contextmanager
    def accounts(self, slides: Sequence[Slide]) -> Iterator[Accounts]:
        """What is charged inside is stored with the site's other writes there, and in the counter before those."""
        stores = list(dict.fromkeys([self._store, self.counter]))
        with stores[0].transaction(), stores[-1].transaction():
            spent = spending(*stores)
            yield Accounts([(self.account("id", s.patient), self.account("bag", s.path)) for s in slides], spent)
            for store in stores:
                store.put(Spending.model_construct(by_account=spent))
