"""The lead's decisions about sites. They are kept outside the folder too, so that restoring it undoes none of them."""

from pathlib import Path
from typing import Literal

from fedslide.common.daemon import counter
from fedslide.common.daemon.state_folder import open_store
from fedslide.common.exchange.joining import Invitation
from fedslide.common.storage.records import Record
from fedslide.common.storage.store import Store
from fedslide.server.history.records import Hold, Member


class Decision(Record):
    """Numbered from 1, in the folder and in its counter."""

    site: str
    kind: Literal["admit again", "revoke", "withdraw", "rebuild"]
    key: str = ""
    """The one that is admitted again. An older key under that name stays revoked."""


class Copied(Record):
    """Marks a backup that has not yet been run beside its counter."""

    when: str


def open_coordinator(folder: Path) -> Store:
    """With every decision applied that came after the folder was copied."""
    store = open_store(folder, "coordinator")
    if (invitation := store.get(Invitation)) and (path := counter.find_counter(store, invitation.authority)).exists():
        for number, decision in enumerate(Store(path).all(Decision), 1):
            if not store.has(Decision, number):
                _apply(store, decision, number)
    return store


def open_counter(store: Store) -> Store:
    """A new one starts with the folder's decisions."""
    outside = counter.open_counter(store, store.require(Invitation).authority)
    for decision in store.all(Decision)[outside.last(Decision) :]:
        outside.append(decision)
    return outside


def decide(store: Store, decision: Decision) -> None:
    _apply(store, decision, open_counter(store).append(decision))
    store.delete(Copied)


def doubts(store: Store) -> list[str]:
    copied, invitation = store.get(Copied), store.get(Invitation)
    if not (copied and invitation) or counter.find_counter(store, invitation.authority).exists():
        return []
    return [
        f"This folder is a backup of {copied.when}, and the record of later decisions is not on this machine. "
        "Repeat any `revoke` and `withdraw` that came after it."
    ]


def _apply(store: Store, decision: Decision, number: int) -> None:
    with store.transaction():
        if member := store.get(Member, decision.site):
            is_back = decision.kind == "admit again" and decision.key == member.public_key
            store.put(member.replace(revoked=not is_back), member.name)
        if decision.kind in ("withdraw", "rebuild"):
            from fedslide.server.history import lineage, undoing  # They load PyTorch, which `status` does without.

            undoing.withdraw(store, lineage.batches_of(store, decision.site), decision.kind == "rebuild")
            store.delete(Hold, decision.site)
        store.put(decision, number)
