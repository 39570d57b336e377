"""The one error that users are meant to see."""

from collections.abc import Iterable, Mapping, Sequence
from difflib import get_close_matches
from typing import TypeVar

T = TypeVar("T")
PROBLEMS_SHOWN = 10


class InputError(Exception):
    """A mistake in the user's files or arguments. Its text names the place and the remedy."""


def refuse(problems: Sequence[str]) -> None:
    """Raise one error for all the problems found, if there are any."""
    if problems:
        hidden = len(problems) - PROBLEMS_SHOWN
        raise InputError("\n".join([*problems[:PROBLEMS_SHOWN], *([f"... and {hidden} more."] if hidden > 0 else [])]))


def suggest(name: str, valid: Iterable[str]) -> str:
    """The remedy for an unknown name: the nearest valid one, and the list of them all."""
    by_lower = {choice.lower(): choice for choice in valid}
    nearest = get_close_matches(name.lower(), by_lower, n=1)
    hint = f"Did you mean {by_lower[nearest[0]]!r}? " if nearest else ""
    return f"{hint}Use one of: {', '.join(by_lower.values())}."


def look_up(table: Mapping[str, T], name: str, kind: str) -> T:
    if name not in table:
        raise InputError(f"Unknown {kind} {name!r}. {suggest(name, table)}")
    return table[name]


class NotInstalledError(InputError):
    """A file or a message names a part that no loaded code has added."""


def installed(table: Mapping[str, T], name: str, kind: str) -> T:
    if name not in table:
        raise NotInstalledError(
            f"The {kind} {name!r} is not installed. These are: {', '.join(table)}. "
            "Load the file that adds it, with `fedslide --plugin FILE.py ...` or by importing it."
        )
    return table[name]
