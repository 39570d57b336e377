"""A coordinator's or a site's folder, which only its owner can read."""

import secrets
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from fedslide.common.runtime.errors import InputError
from fedslide.common.storage.files import make_folder, write_file
from fedslide.common.storage.store import Store

PRIVATE = 0o600


def state_file(folder: Path, side: str) -> Path:
    return folder / f"{side}.db"


@contextmanager
def new_folder(folder: Path) -> Iterator[None]:
    """Make the folder. If filling it fails, it is left empty, so that the command can be run again."""
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise InputError(f"{folder} already exists and is not empty. Choose a new folder: init never overwrites one.")
    make_folder(folder).chmod(0o700)
    try:
        yield
    except BaseException:
        shutil.rmtree(folder, ignore_errors=True)
        raise


def open_store(folder: Path, side: str) -> Store:
    if not state_file(folder, side).is_file():
        raise InputError(f"{folder} is not a {side}'s folder. Check the path, or make one with `fedslide {side} init`.")
    return Store(state_file(folder, side))


def new_secret(folder: Path) -> Path:
    """The secret without which no local process can take work from Flower's Runtime API."""
    write_file(folder / "secret", secrets.token_hex(32), PRIVATE)
    return folder / "secret"
