"""The record of all that has left the site. Each entry's link is a hash of it and of all before it."""

import hashlib
import json
import time
from typing import NamedTuple

from fedslide.common.storage.records import Record
from fedslide.common.storage.store import Store


class AuditEntry(Record):
    time: float
    kind: str
    size: int
    patients: int
    sha256: str
    epsilon_spent: float | None = None
    """For a sum under noise: the most that any of its patients had spent after it."""
    link: str | None = None
    """None for an entry from before entries were chained. The next link covers it."""


class AuditHead(Record):
    """Stored apart, so that losing the newest entries shows too."""

    entries: int
    link: str


class Audit(NamedTuple):
    entries: list[AuditEntry]
    links: list[str]
    fault: str | None


def _link(before: str, entry: AuditEntry) -> str:
    fields = [before, entry.time, entry.kind, entry.size, entry.patients, entry.sha256]
    fields += [] if entry.epsilon_spent is None else [entry.epsilon_spent]
    return hashlib.sha256(json.dumps(fields).encode()).hexdigest()


def record(store: Store, kind: str, data: bytes, patients: int, epsilon_spent: float | None = None) -> None:
    entry = AuditEntry(
        time=time.time(),
        kind=kind,
        size=len(data),
        patients=patients,
        sha256=hashlib.sha256(data).hexdigest(),
        epsilon_spent=epsilon_spent,
    )
    with store.transaction():
        head = store.get(AuditHead)
        if head is None:
            links = read_audit(store).links
            head = AuditHead(entries=len(links), link=links[-1] if links else "")
        link = _link(head.link, entry)
        store.append(entry.replace(link=link))
        store.put(AuditHead(entries=head.entries + 1, link=link))


def read_audit(store: Store, expected: str | None = None) -> Audit:
    """`expected` is a head that was noted down elsewhere. Only that exposes someone who rewrites the whole chain."""
    with store.transaction():
        entries, head = store.all(AuditEntry), store.get(AuditHead)
    links: list[str] = []
    for entry in entries:
        links.append(_link(links[-1] if links else "", entry))
    fault = None
    if broken := [
        n for n, (entry, link) in enumerate(zip(entries, links, strict=True), 1) if entry.link not in (None, link)
    ]:
        fault = f"entry {broken[0]}, or one before it, was changed or removed"
    elif (head or any(entry.link for entry in entries)) and head != AuditHead(
        entries=len(links), link=links[-1] if links else ""
    ):
        fault = "its newest entries were changed or removed"
    elif expected is not None and expected.strip().lower() not in links:
        fault = "it never had the head that you gave"
    return Audit(entries, links, fault)
