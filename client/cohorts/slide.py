"""One labelled slide, as a site knows it."""

import re
from collections import defaultdict
from collections.abc import Iterable

from fedslide.common.runtime.seeds import derive_seed
from fedslide.common.storage.records import Record
from fedslide.common.tasks.task import ClassName, plain

VALIDATION_ONE_IN = 10


class Slide(Record):
    slide_id: str
    patient: str
    task: str
    label: str
    path: str
    """The slide's bag or, until it is extracted, the slide itself."""
    mpp: float | None = None
    site: str | None = None
    centre: str | None = None
    """Where it came from, if a site holds several centres' slides."""
    fold: int | None = None
    validation: bool | None = None
    """Set by a simulation that has split ratios to keep. Otherwise a hash of the patient decides."""
    place: str = ""
    """The table and row that list it, for messages."""

    @property
    def class_name(self) -> ClassName:
        return ClassName(self.task, self.label)

    def is_validation(self, seed: int) -> bool:
        if self.validation is not None:
            return self.validation
        return derive_seed(seed, "validation", self.patient) % VALIDATION_ONE_IN == 0


def patient_key(written: str) -> str:
    """What two spellings of one patient share. Spreadsheets add `.0` to numbers, and drop their leading zeros."""
    folded = re.sub("[\u2010-\u2015\u2212]", "-", plain(written.lstrip("'")))
    return (folded.lstrip("0") or "0" if folded.isdecimal() else folded).upper()


def patients_of(slides: Iterable[Slide]) -> set[str]:
    return {slide.patient for slide in slides}


def grouped(slides: Iterable[Slide], field: str) -> dict[str, list[Slide]]:
    """Slides by the value of a field, in order of that value."""
    groups: dict[str, list[Slide]] = defaultdict(list)
    for slide in slides:
        groups[getattr(slide, field)].append(slide)
    return dict(sorted(groups.items()))
