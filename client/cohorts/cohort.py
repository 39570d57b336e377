"""A cohort folder: its table's rows joined to their files, all checked before any work starts."""

import re
from collections.abc import Collection, Iterable, Sequence
from pathlib import Path

from fedslide.client.cohorts.label_table import LabelTable, Row, column_name, find_table, read_label_table
from fedslide.client.cohorts.labels import usual_spellings
from fedslide.client.cohorts.listing import BAG_SUFFIXES, SLIDE_SUFFIXES, files_by_id, id_of, not_read
from fedslide.client.cohorts.missing import is_missing, may_be_a_class, missing_among
from fedslide.client.cohorts.patient_ids import likely_patient_column, one_spelling_each, wider_patient_column
from fedslide.client.cohorts.slide import Slide, patient_key
from fedslide.common.encoders.tilings import COARSEST_MPP, FINEST_MPP, is_plausible_mpp
from fedslide.common.output.progress import say
from fedslide.common.runtime.errors import InputError, refuse, suggest
from fedslide.common.tasks.task import Task, plain

ROUNDED_NUMBER = r"\d[.,]\d+[eE]\+\d+"


class Cohort:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.table: LabelTable = read_label_table(find_table(folder))
        self.unlabelled: list[str] = []
        """The slides that were left out for lack of a label."""

    def has(self, column: str) -> bool:
        return column in self.table.columns

    def column(self, name: str | None, default: str) -> str | None:
        """The column that the user named, which must exist, or else the default one if there is one."""
        if name is None:
            return default if self.has(default) else None
        if column_name(name) in self.table.written:
            return self.table.columns[self.table.written.index(column_name(name))]
        if not self.has(column_name(name)):
            raise InputError(f"{self.table.path} has no column {name!r}. {suggest(name, self.table.columns)}")
        return column_name(name)

    def slides(
        self,
        site_column: str | None = None,
        fold_column: str | None = None,
        tasks: Iterable[Task] = (),
        one_slide_each: bool = False,
    ) -> list[Slide]:
        """The table's slides, with tasks and labels as it spells them. Their files are found, not yet read.

        Rows without a label are left out, unless one of `tasks` has a class that is spelled like such a mark.
        """
        rows = self._labelled({spelling for task in tasks for spelling in task.labels_by_spelling()})
        filled = [column for column in ("patient_id", "task", site_column, fold_column) if column and self.has(column)]
        if not (self.has("patient_id") or one_slide_each):
            others = (column for column in self.table.columns if column not in (site_column, fold_column))
            if column := likely_patient_column(rows, others):
                raise InputError(
                    f"{self.table.path} has no patient_id column, and {column} looks like one. Rename it to patient_id "
                    "or, if every slide is of another patient, add a patient_id column with the slides' ids."
                )
        elif self.has("patient_id") and (column := wider_patient_column(rows, self.table.columns)):
            raise InputError(
                f"{self.table.path} has a column {column}, by which several of its patients or cases are one person. "
                "Call the column that tells people apart patient_id, and remove the other."
            )
        sites = usual_spellings(row.cells[site_column] for row in rows) if site_column else {}
        patients = one_spelling_each(row.cells["patient_id"] for row in rows) if self.has("patient_id") else {}
        slides, problems = [], []
        for row in rows:
            place, cells = self.table.place(row), row.cells
            blank = [c for c in filled if is_missing(cells[c]) or (c == "patient_id" and plain(cells[c]) == "none")]
            if blank := blank if cells["slide_id"] else ["slide_id"]:
                state = f"{cells[blank[0]]!r}, which marks a missing value" if cells[blank[0]] else "empty"
                problems.append(f"{place}: {blank[0]} is {state}. Fill it in, or remove the row.")
            elif re.fullmatch(ROUNDED_NUMBER, cells.get("patient_id", "")):
                problems.append(
                    f"{place}: patient_id is {cells['patient_id']!r}, which a spreadsheet has rounded. Format the "
                    "column as text, and enter the ids again."
                )
            elif fold_column and not re.fullmatch(r"\d{1,9}([.,]0+)?", cells[fold_column]):
                problems.append(
                    f"{place}: {fold_column} is {cells[fold_column]!r}. Number the folds 0, 1, 2 and so on."
                )
            elif not is_missing(cells.get("mpp", "")) and not is_plausible_mpp(_mpp(cells["mpp"]) or 0):
                problems.append(
                    f"{place}: mpp is {cells['mpp']!r}. Give the microns per pixel, from {FINEST_MPP} to "
                    f"{COARSEST_MPP:g}, or leave the cell empty to use the slide's own."
                )
            else:
                slide_id = slide_id_in(row)
                slides.append(
                    Slide(
                        slide_id=slide_id,
                        patient=patients[patient_key(cells["patient_id"])] if patients else slide_id,
                        task=cells.get("task", ""),
                        label=cells["label"],
                        path="",
                        mpp=_mpp(cells.get("mpp", "")),
                        site=sites[plain(cells[site_column])] if site_column else None,
                        fold=int(re.split("[.,]", cells[fold_column])[0]) if fold_column else None,
                        place=place,
                    )
                )
        refuse(problems + _repeats(slides))
        return slides

    def _labelled(self, classes: Collection[str]) -> list[Row]:
        labels = {row.cells["label"] for row in self.table.rows}
        marks = {mark for mark in missing_among(labels) if plain(mark) not in classes}
        if not classes and (unsure := [mark for mark in marks if may_be_a_class(mark, labels)]):
            raise InputError(
                f"{self.table.path} has the label {unsure[0]!r}, which may be a class or a missing label. Give the "
                "class another name, or empty those cells."
            )
        left_out = [row for row in self.table.rows if row.cells["label"] in marks]
        if len(left_out) == len(self.table.rows):
            raise InputError(f"{self.table.path} has no row with a label. Fill in the label column.")
        self.unlabelled = [slide_id_in(row) for row in left_out]
        if left_out:
            shown = ", ".join(sorted(repr(mark) if mark else "empty" for mark in marks))
            say(f"Left out {len(left_out)} rows of {self.table.path} that have no label ({shown}).")
        return [row for row in self.table.rows if row.cells["label"] not in marks]

    def with_files(self, slides: Sequence[Slide], from_pixels: bool = False) -> list[Slide]:
        """The slides with their bags' paths or, `from_pixels` or for lack of bags, their slides' paths."""
        usable = [name for name in (self._features(), "slides") if (self.folder / name).is_dir()]
        if not usable:
            links = (link for link in (self.folder / "features", self.folder / "slides") if link.is_symlink())
            refuse(
                [f"{link} is a broken link to {link.readlink()}. Link it again, by its full path." for link in links]
            )
            raise InputError(
                f"{self.folder} has neither a features/ nor a slides/ folder. Put the slides' files in one."
            )
        folder = self.folder / usable[-1 if from_pixels else 0]
        kind, suffixes = ("bag", BAG_SUFFIXES) if folder.name != "slides" else ("slide file", SLIDE_SUFFIXES)
        unread: list[Path] = []
        files = files_by_id(folder, suffixes, unread)
        foreign = {id_of(file.stem): file for file in unread}
        lookalikes = {_loosely(name): found[0] for name, found in files.items()}
        problems = []
        for slide in slides:
            found = files.get(slide.slide_id, [])
            if not found and (other := foreign.get(slide.slide_id) or foreign.get(Path(slide.slide_id).stem)):
                problems.append(f"{slide.place}: {not_read(other)}")
            elif not found and (like := lookalikes.get(_loosely(slide.slide_id))):
                problems.append(
                    f"{slide.place}: slide {slide.slide_id!r} has no {kind}, but there is {like.name}. "
                    "A spreadsheet may have made the id a number, or its letter case may differ. Format the column as "
                    "text, and write the id as the file has it."
                )
            elif not found:
                problems.append(
                    f"{slide.place}: slide {slide.slide_id!r} has no {kind}. "
                    f"Add {folder / slide.slide_id}{suffixes[0]}, or remove the row."
                )
            elif len(found) > 1:
                problems.append(f"{slide.place}: both {found[0]} and {found[1]} fit this slide. Keep only one.")
        refuse(problems)
        return [slide.replace(path=str(files[slide.slide_id][0].absolute())) for slide in slides]

    def _features(self) -> str:
        """TRIDENT calls the folder after its encoder."""
        named = sorted(path.name for path in self.folder.glob("features_*") if path.is_dir())
        if not named or any((self.folder / name).is_dir() for name in ("features", "slides")):
            return "features"
        if named[1:]:
            raise InputError(f"{self.folder} has {' and '.join(named)}. Link the one that is meant as features.")
        return named[0]


def slide_id_in(row: Row) -> str:
    written = row.cells["slide_id"]
    return id_of(Path(written).stem if written.lower().endswith(BAG_SUFFIXES + SLIDE_SUFFIXES) else written)


def _loosely(slide_id: str) -> str:
    """What is left of an id when a spreadsheet has taken it for a number, or a person has retyped it."""
    if re.fullmatch(r"\d+([.,]\d+)?([eE]\+?\d{1,2})?", slide_id):
        return f"{float(slide_id.replace(',', '.')):.6g}"
    return plain(slide_id)


def _mpp(cell: str) -> float | None:
    """A decimal comma is as good as a point, since no resolution is in the thousands."""
    return float(cell.replace(",", ".")) if re.fullmatch(r"\d*[.,]?\d+([eE]-?\d+)?", cell) else None


def _repeats(slides: Sequence[Slide]) -> list[str]:
    """Slides listed twice, and patients in two folds."""
    problems = []
    by_id: dict[str, Slide] = {}
    by_patient: dict[str, Slide] = {}
    for slide in slides:
        if (first := by_id.setdefault(slide.slide_id, slide)) is not slide:
            problems.append(
                f"{slide.place}: duplicate slide_id {slide.slide_id!r}, first in {_row(first)}. Remove one."
            )
        elif (first := by_patient.setdefault(slide.patient, slide)).fold != slide.fold:
            problems.append(
                f"{slide.place}: patient {slide.patient!r} is in fold {slide.fold} here and in fold {first.fold} in "
                f"{_row(first)}. Put all of a patient's slides in one fold."
            )
    return problems


def _row(slide: Slide) -> str:
    return slide.place.rpartition(", ")[2]
