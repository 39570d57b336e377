"""One side's state: records by type and key, in SQLite. Without a path it is a temporary database."""

import hashlib
import sqlite3
import threading
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from typing import TypeVar

from fedslide.common.runtime.errors import InputError
from fedslide.common.storage.records import Record

FORMAT_VERSION = 2
R = TypeVar("R", bound=Record)
Key = str | int


def _name(kind: type[Record] | str) -> str:
    return kind if isinstance(kind, str) else kind.stored_as or kind.__name__


class Store:
    def __init__(self, path: Path | None = None) -> None:
        if path:
            path.touch(mode=0o600)  # SQLite gives its side files the same mode.
        self._lock = threading.RLock()
        self._db = sqlite3.connect(path or "", timeout=60, isolation_level=None, check_same_thread=False)
        self._db.execute("PRAGMA synchronous = EXTRA")  # What a patient has spent must outlast a power cut.
        (version,) = self._db.execute("PRAGMA user_version").fetchone()
        if version > FORMAT_VERSION:
            raise InputError(f"{path} has format {version}, from a newer fedslide. Upgrade fedslide to open it.")
        if self._db.execute("PRAGMA journal_mode").fetchone() == ("wal",):
            # Format 1's write-ahead log needs shared memory, which a network file system lacks.
            with suppress(sqlite3.OperationalError):  # Another process has it open, so the next one will do this.
                self._db.execute("PRAGMA journal_mode = DELETE")
        if version < FORMAT_VERSION:  # Older records are brought up to date as they are read.
            self._db.executescript(
                "PRAGMA page_size = 32768;"
                "CREATE TABLE IF NOT EXISTS records (kind TEXT, key, value BLOB, PRIMARY KEY (kind, key));"
                f"PRAGMA user_version = {FORMAT_VERSION};"
            )

    @contextmanager
    def transaction(self) -> Iterator[None]:
        """All the writes inside happen, or none does. An inner transaction joins the outer one."""
        with self._lock:
            if self._db.in_transaction:
                yield
                return
            self._db.execute("BEGIN IMMEDIATE")
            with self._db:
                yield

    def put(self, record: Record, key: Key = "") -> None:
        self._run("REPLACE INTO records VALUES (?, ?, ?)", _name(type(record)), key, record.to_bytes())

    def append(self, record: Record) -> int:
        """Store a record under the next number of its kind, counting from 1."""
        with self.transaction():
            number = self.last(type(record)) + 1
            self.put(record, number)
        return number

    def get(self, kind: type[R], key: Key = "") -> R | None:
        rows = self._run("SELECT value FROM records WHERE kind = ? AND key = ?", _name(kind), key)
        return kind.from_bytes(rows[0][0]) if rows else None

    def require(self, kind: type[R], key: Key = "") -> R:
        record = self.get(kind, key)
        if record is None:
            raise KeyError(f"no {_name(kind)} is stored under {key!r}")
        return record

    def has(self, kind: type[Record], key: Key = "") -> bool:
        return bool(self._run("SELECT 1 FROM records WHERE kind = ? AND key = ?", _name(kind), key))

    def all(self, kind: type[R]) -> list[R]:
        """Every record of a kind, in order of key."""
        rows = self._run("SELECT value FROM records WHERE kind = ? ORDER BY key", _name(kind))
        return [kind.from_bytes(value) for (value,) in rows]

    def keys(self, kind: type[Record] | str) -> list[object]:
        return [key for (key,) in self._run("SELECT key FROM records WHERE kind = ? ORDER BY key", _name(kind))]

    def last(self, kind: type[Record]) -> int:
        """The highest key of a numbered kind, or 0."""
        return int(self._run("SELECT coalesce(max(key), 0) FROM records WHERE kind = ?", _name(kind))[0][0])

    def delete(self, kind: type[Record], key: Key = "") -> None:
        self._run("DELETE FROM records WHERE kind = ? AND key = ?", _name(kind), key)

    def digest(self, kind: type[Record], key: Key = "") -> str:
        ((value,),) = self._run("SELECT value FROM records WHERE kind = ? AND key = ?", _name(kind), key)
        return hashlib.sha256(value).hexdigest()

    def copy_to(self, path: Path) -> None:
        """The state at one moment, whatever other processes are writing."""
        path.touch(mode=0o600)
        with self._lock, closing(sqlite3.connect(path)) as copy:
            self._db.backup(copy)

    @contextmanager
    def rehearsal(self) -> Iterator[None]:
        """A transaction that is never committed."""
        with self.transaction():
            yield
            self._db.rollback()

    def _run(self, statement: str, *values: object) -> list[tuple[bytes]]:
        with self._lock:
            return self._db.execute(statement, values).fetchall()
