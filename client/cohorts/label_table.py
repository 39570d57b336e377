"""The one reader of label tables: CSV, TSV and Excel, as people save them."""

import csv
import io
import re
import zipfile
from contextlib import closing, suppress
from dataclasses import dataclass
from pathlib import Path

from fedslide.common.runtime import limits
from fedslide.common.runtime.errors import InputError, refuse
from fedslide.common.tasks.task import plain, visible

SUFFIXES = (".csv", ".tsv", ".xlsx")
TABLE_NAMES = tuple(f"labels{suffix}" for suffix in SUFFIXES)
REQUIRED = ("slide_id", "label")
# Other tools' and archives' names, without their punctuation. The first that is there serves where ours is absent.
OTHER_NAMES = {
    "slide_id": ("slideid", "filename", "slide", "wsi"),
    "patient_id": (
        *("patientid", "patient", "patientnumber", "patientno", "patientbarcode", "bcrpatientbarcode", "mrn"),
        *("subjectid", "participantid", "personid", "donorid", "casesubmitterid", "casessubmitterid", "caseid"),
    ),
    "label": ("subtype",),
    "site": ("center", "centre"),
}

Cells = list[tuple[int, list[str]]]


@dataclass(frozen=True)
class Row:
    number: int
    """As an editor or a spreadsheet shows it."""
    cells: dict[str, str]


@dataclass(frozen=True)
class LabelTable:
    path: Path
    columns: tuple[str, ...]
    rows: tuple[Row, ...]
    written: tuple[str, ...]
    """The columns under their own names, where `columns` has ours."""

    def place(self, row: Row) -> str:
        return f"{self.path}, row {row.number}"


def column_name(header: str) -> str:
    return re.sub(r"[ -]", "_", plain(header))


def find_table(cohort: Path) -> Path:
    if not cohort.is_dir():
        raise InputError(f"{cohort} is not a folder. A cohort is a folder with labels.csv and features/ or slides/.")
    # Excel's lock files start with ~, and macOS's with a dot.
    tables = sorted(path for path in cohort.iterdir() if path.suffix.lower() in SUFFIXES and path.name[0] not in "~.")
    named = [path for path in tables if path.name.lower().endswith(TABLE_NAMES)]
    found = (
        [path for path in named if path.name.lower() in TABLE_NAMES] or named or (tables if len(tables) == 1 else [])
    )
    if not found:
        remedy = "Add one, or labels.xlsx, with the columns slide_id and label."
        if cohort.name.startswith(("features", "slides")):
            remedy = f"Give the folder above it, with the table beside {cohort.name}/."
        raise InputError(f"{cohort} has no labels.csv. {remedy}")
    if len(found) > 1:
        raise InputError(f"{cohort} has both {found[0].name} and {found[1].name}. Keep only the one that is meant.")
    return found[0]


def read_label_table(path: Path, required: tuple[str, ...] = REQUIRED) -> LabelTable:
    try:
        _check_size(path)
        sheets = _sheets(path) if path.suffix.lower() == ".xlsx" else {}
        readings = list(sheets.values()) if path.suffix.lower() == ".xlsx" else _splits(path)
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}. Check the file and its permissions.") from None
    tables = {number: table for number, lines in enumerate(readings) if (table := _from_header(lines, required))}
    if len({str(table[1]) for table in tables.values() if table[1][1:]}) > 1 and sheets:
        names = " and ".join(repr(list(sheets)[number]) for number in tables)
        raise InputError(f"{path} has a table in each of the sheets {names}. Put all rows in one, and hide the others.")
    if tables:
        return _table(path, *max(tables.values(), key=lambda table: len(table[1]) > 1))
    headers = (cells for lines in readings for _, cells in lines[:20] if set(required) & set(_columns(cells)))
    remedy = "Add or rename them." + " Hidden sheets are not read." * (path.suffix.lower() == ".xlsx")
    if found := next(headers, None):
        missing = " and ".join(name for name in required if name not in _columns(found))
        remedy = f"It has {', '.join(filter(None, map(str.strip, found)))}. Rename one to {missing}, or add that."
    raise InputError(f"{path} has no header row with the columns {' and '.join(required)}. {remedy}")


def _from_header(lines: Cells, required: tuple[str, ...]) -> tuple[list[str], Cells] | None:
    """The header is the first row that names the required columns. A title may stand above it."""
    for index, (_, cells) in enumerate(lines):
        if set(required) <= set(columns := _columns(cells)):
            return columns, lines[index:]
    return None


def _check_size(path: Path) -> None:
    size = path.stat().st_size
    if zipfile.is_zipfile(path):  # A workbook's XML is about ten times as long as the same table's CSV.
        with suppress(zipfile.BadZipFile), zipfile.ZipFile(path) as workbook:
            size = max(size, sum(part.file_size for part in workbook.infolist()) // 10)
    if size > limits.TABLE_BYTES:
        raise InputError(
            f"{path} is over the limit of {limits.TABLE_BYTES >> 20} MB for a table. Remove spare columns."
        )


def _splits(path: Path) -> list[Cells]:
    """The file's cells under each separator that people use."""
    try:
        text = path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError:
        raise InputError(f"{path} is not UTF-8 text. Save it as 'CSV UTF-8'.") from None
    try:
        return [
            list(enumerate(csv.reader(io.StringIO(text), delimiter=separator, skipinitialspace=True), 1))
            for separator in ",;\t|"
        ]
    except csv.Error as error:
        raise InputError(f"{path} is not a readable table ({error}). Look for an unclosed quotation mark.") from None


def _sheets(path: Path) -> dict[str, Cells]:
    """The visible ones. An error such as #N/A reads as its text."""
    from openpyxl import load_workbook

    try:
        with closing(load_workbook(path, read_only=True, data_only=True)) as book:
            sheets = [sheet for sheet in book.worksheets if sheet.sheet_state == "visible"]
            for sheet in sheets:
                sheet.reset_dimensions()  # Some programs state them wrongly.
            return {s.title: list(enumerate(([*map(_text, row)] for row in s.values), 1)) for s in sheets}
    except (ValueError, KeyError, TypeError, SyntaxError, zipfile.BadZipFile):
        raise InputError(f"{path} is not an Excel workbook. Save it again as .xlsx or as CSV.") from None


def _text(cell: object) -> str:
    return "" if cell is None else str(int(cell) if isinstance(cell, float) and cell.is_integer() else cell)


def _columns(header: list[str]) -> list[str]:
    columns = [column_name(cell) for cell in header]
    bare = [re.sub(r"[\W_]", "", column) for column in columns]
    for ours, others in OTHER_NAMES.items():
        for other in others:
            if ours not in columns and other in bare:
                columns[bare.index(other)] = ours
    return columns


def _table(path: Path, columns: list[str], lines: Cells) -> LabelTable:
    (header_row, header), *body = lines
    if len(body) > limits.TABLE_ROWS:
        raise InputError(f"{path} is over the limit of {limits.TABLE_ROWS:,} rows. Split the cohort.")
    problems = [
        f"{path}, row {header_row}: two columns are called {name}. Rename or remove one."
        for name in sorted({name for name in columns if name and columns.count(name) > 1})
    ]
    rows = []
    for number, raw in body:
        cells = [visible(cell).strip() for cell in raw]
        if not any(cells) or raw == header:
            continue
        if any(cells[len(columns) :]) or any("\n" in cell and cell.count(",") >= len(columns) - 1 for cell in cells):
            problems.append(
                f"{path}, row {number}: the cells do not line up with the header. Put quotation marks around a "
                "value that holds the separator, and close any that are open."
            )
        cells += [""] * (len(columns) - len(cells))
        rows.append(Row(number, dict(zip(columns, cells, strict=False))))
    if not rows:
        problems.append(f"{path} has no rows under its header. Add one row for each slide.")
    refuse(problems)
    return LabelTable(path, tuple(columns), tuple(rows), tuple(map(column_name, header)))
