"""Running a user's own file, which may add networks, heads, sums and a method."""

import runpy
from functools import cache
from pathlib import Path
from typing import Any


def load_plugin(file: Path) -> dict[str, Any]:
    """All that the file defines. It is run again only if it has changed."""
    return _run(file.resolve(), file.read_bytes())


@cache
def _run(file: Path, source: bytes) -> dict[str, Any]:
    return runpy.run_path(str(file), run_name=file.stem)
