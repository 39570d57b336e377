"""Where files go, and how they are written so that a crash leaves no half of one."""

import csv
import hashlib
import os
import secrets
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from fedslide.common.runtime.errors import InputError

FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r")


def cache_folder(name: str) -> Path:
    root = os.environ.get("FEDSLIDE_CACHE") or Path(
        os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "fedslide"
    )
    # The cache holds features of patients' slides, so it is its owner's alone.
    return make_folder(make_folder(Path(root), mode=0o700) / name)


def make_folder(path: Path, mode: int = 0o777) -> Path:
    try:
        path.mkdir(mode=mode, parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(f"Cannot make the folder {path}: {error.strerror}. Choose another folder.") from None
    return path


def check_exists(path: Path) -> None:
    if not os.path.lexists(path):
        raise InputError(f"{path} does not exist. Check the path.")


def check_writable(folder: Path) -> None:
    """Refuse a folder that could not be made or written to, before the work whose results it is for."""
    nearest = next(path for path in (folder, *folder.absolute().parents) if os.path.lexists(path))
    if not (nearest.is_dir() and os.access(nearest, os.W_OK | os.X_OK)):
        raise InputError(
            f"Cannot make the folder {folder}: {nearest} is a file, or is read-only. Choose another folder."
        )


@contextmanager
def written_aside(path: Path) -> Iterator[Path]:
    """Yield a temporary path, which takes the place of `path` once it is whole and on the disk."""
    aside = path.with_name(f".{secrets.token_hex(8)}.partial")
    try:
        yield aside
        with aside.open("rb+") as file:
            os.fsync(file.fileno())
        aside.replace(path)
    finally:
        aside.unlink(missing_ok=True)


def write_file(path: Path, content: str | bytes, mode: int = 0o666) -> None:
    with written_aside(path) as aside:
        aside.touch(mode=mode)
        aside.write_bytes(content.encode() if isinstance(content, str) else content)


def write_table(path: Path, header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Write a CSV file. Text that a spreadsheet would run as a formula gets a leading apostrophe."""
    with written_aside(path) as aside, aside.open("w", newline="", encoding="utf-8", errors="replace") as file:
        csv.writer(file, lineterminator="\n").writerows(map(_as_text, row) for row in [header, *rows])


def _as_text(cell: object) -> object:
    return f"'{cell}" if isinstance(cell, str) and cell.startswith(FORMULA_STARTS) else cell


def file_digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def stamp(files: Iterable[Path]) -> str:
    """A text that changes when any of the files does, and that costs no reading."""
    states = sorted((status.st_size, status.st_mtime_ns) for status in map(Path.stat, files))
    return hashlib.sha256(repr(states).encode()).hexdigest()[:16]
