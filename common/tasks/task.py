"""A task: one subtyping question, with its classes, their spellings and their prompts."""

import re
import unicodedata
from collections.abc import Iterable
from functools import cache
from pathlib import Path
from typing import Annotated, NamedTuple, Self

from pydantic import Field, StringConstraints, ValidationInfo, model_validator

from fedslide.common.runtime import limits
from fedslide.common.runtime.errors import InputError, suggest
from fedslide.common.storage.records import FROM_USER, Record

Text = Annotated[str, StringConstraints(strip_whitespace=True, min_length=1, max_length=300)]


class ClassName(NamedTuple):
    task: str
    label: str

    def __str__(self) -> str:
        return f"{self.task}/{self.label}"

    @property
    def key(self) -> tuple[str, str]:
        """For seeds and orders, which must not depend on how a table spells it."""
        return plain(self.task), plain(self.label).upper()


def visible(text: str) -> str:
    """In one Unicode form, and without the marks that no editor shows."""
    if text.isascii() and text.isprintable():
        return text
    shown = (c for c in text if c.isspace() or unicodedata.category(c) not in ("Cf", "Cc"))
    return unicodedata.normalize("NFC", "".join(shown))


def plain(spelling: str) -> str:
    """What is left of a name when letter case, spacing, the Unicode form and a whole number's `.0` are ignored."""
    folded = " ".join(unicodedata.normalize("NFKC", visible(spelling)).casefold().replace("_", " ").split())
    return whole[1] if (whole := re.fullmatch(r"(-?\d+)[.,]0+", folded)) else folded


class Subtype(Record):
    spellings: tuple[Text, ...] = ()
    prompts: tuple[Text, ...] = ()


class Task(Record):
    name: Text
    spellings: tuple[Text, ...] = ()
    negatives: tuple[Text, ...] = ("fat", "connective tissue", "necrosis")
    classes: dict[Text, Subtype] = Field(min_length=1, max_length=limits.CLASSES)

    @model_validator(mode="after")
    def _spellings_name_one_class(self, info: ValidationInfo) -> Self:
        """A stored task must open, even one whose classes differ only in what is now ignored."""
        owners: dict[str, str] = {}
        for label, subtype in self.classes.items() if info.context == FROM_USER else ():
            for spelling in (label, *subtype.spellings):
                if owners.setdefault(plain(spelling), label) != label:
                    raise ValueError(f"{spelling!r} is a spelling of both {owners[plain(spelling)]} and {label}")
        return self

    def is_called(self, name: str) -> bool:
        return plain(name) in map(plain, (self.name, *self.spellings))

    def labels_by_spelling(self) -> dict[str, str]:
        """Each class's short name, by the plain form of every way to spell it."""
        return {plain(word): label for label, subtype in self.classes.items() for word in (label, *subtype.spellings)}

    def prompts(self, label: str) -> tuple[str, ...]:
        # The task's name stands in for the organ, without which many labels would name several classes.
        return self.classes[label].prompts or (f"{label} ({self.name})",)


@cache
def built_in_tasks() -> dict[str, Task]:
    return {task.name: task for task in map(Task.from_toml, sorted(Path(__file__).parent.glob("*.toml")))}


def find_task(tasks: Iterable[Task], name: str) -> Task | None:
    # An exact name wins over another task's spelling.
    return min((task for task in tasks if task.is_called(name)), key=lambda task: task.name != name, default=None)


def load_task(name_or_file: str, folder: Path = Path()) -> Task:
    """A built-in task by any of its spellings, or a TOML file, whose path may be relative to `folder`."""
    if name_or_file.lower().endswith(".toml"):
        return Task.from_toml(folder / name_or_file)
    if task := find_task(built_in_tasks().values(), name_or_file):
        return task
    raise InputError(f"Unknown task {name_or_file!r}. {suggest(name_or_file, built_in_tasks())} Or give a .toml file.")
