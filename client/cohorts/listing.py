"""Finding slides' files among files and folders."""

import os
from collections import defaultdict
from collections.abc import Iterable, Iterator
from pathlib import Path

from fedslide.common.errors import InputError


def files_by_id(paths: Iterable[Path], suffixes: tuple[str, ...]) -> dict[str, list[Path]]:
    """Files by their name without its last extension. A file that is named is taken whatever its extension."""
    found: dict[str, list[Path]] = defaultdict(list)
    for path in paths:
        if not os.path.lexists(path):
            raise InputError(f"{path} does not exist. Check the path.")
        for file in _walk(path, suffixes) if path.is_dir() else [path]:
            # Two ways to one file are one slide, not a collision.
            if all(file.resolve() != other.resolve() for other in found[file.stem]):
                found[file.stem].append(file)
    return dict(found)


def _walk(folder: Path, suffixes: tuple[str, ...]) -> Iterator[Path]:
    seen = set()
    for parent, folders, files in os.walk(folder, followlinks=True):
        if (real := os.path.realpath(parent)) in seen:  # A link back to a folder above.
            folders.clear()
            continue
        seen.add(real)
        folders[:] = sorted(name for name in folders if not name.startswith("."))
        yield from (Path(parent, name) for name in sorted(files) if name[0] != "." and name.lower().endswith(suffixes))
