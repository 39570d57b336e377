"""A daemon's failures, for `status`. The file never grows, so it can be written when the store cannot."""

import os
import resource
import shutil
from contextlib import suppress
from pathlib import Path

FILE, SLOT_BYTES = "health", 512
CRASHES, REQUESTS, SLOTS = 1, 0, 8
"""A slot is one request's failure, or from `CRASHES` on one process's."""
LEAST_FREE_BYTES = 16 << 20


def reset(folder: Path) -> None:
    for slot in range(SLOTS):
        note(folder, slot, "")


def note(folder: Path, slot: int, text: str) -> None:
    with suppress(OSError):
        (folder / FILE).touch(0o600)
        with (folder / FILE).open("r+b", buffering=0) as file:
            os.pwrite(file.fileno(), text.encode(errors="replace")[:SLOT_BYTES].ljust(SLOT_BYTES), slot * SLOT_BYTES)


def with_cause(text: str) -> str:
    """SQLite calls a file that may not grow an I/O error."""
    limit = resource.getrlimit(resource.RLIMIT_FSIZE)[0]
    if limit != resource.RLIM_INFINITY:
        return f"{text}. This daemon's files may have only {limit >> 10} kB, as on a full disk: lift its `ulimit -f`."
    return f"{text}. Check the disk's free space and quota." if "disk" in text.lower() else text


def problems(folder: Path) -> list[str]:
    written = (folder / FILE).read_bytes() if (folder / FILE).exists() else b""
    slots = (
        written[at : at + SLOT_BYTES].decode(errors="ignore").strip("\0 ") for at in range(0, len(written), SLOT_BYTES)
    )
    free = shutil.disk_usage(folder).free
    return [
        *filter(None, slots),
        *[f"The disk is full: {free >> 20} MB are free under {folder}."] * (free < LEAST_FREE_BYTES),
    ]
