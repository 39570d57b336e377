"""Tables of estimates, which read well on a page and stay numbers in a CSV file."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from fedslide.common.storage.files import write_table


@dataclass(frozen=True)
class Estimate:
    value: float | None
    spread: float | None = None
    interval: tuple[float, float] | None = None
    digits: int = 1

    def __str__(self) -> str:
        if self.value is None:
            return "-"
        form = f"z.{self.digits}f"
        spread = "" if self.spread is None else f" ± {self.spread:{form}}"
        interval = "" if self.interval is None else f" [{self.interval[0]:{form}}, {self.interval[1]:{form}}]"
        return f"{self.value:{form}}{spread}{interval}"


Cell = str | int | Estimate


@dataclass(frozen=True)
class Table:
    headings: Sequence[str]
    rows: Sequence[Sequence[Cell]]

    def write(self, path: Path, data: str) -> None:
        """As CSV, with columns of their own for spreads and intervals, and one that names the data."""
        columns: dict[str, list[object]] = {}
        for index, heading in enumerate(self.headings):
            cells = [row[index] for row in self.rows]
            parts = [_parts(cell) for cell in cells]
            for suffix in dict.fromkeys(["", *(suffix for part in parts for suffix in part)]):
                columns[heading + suffix] = [part.get(suffix) for part in parts]
        write_table(path, [*columns, "Data"], ([*row, data] for row in zip(*columns.values(), strict=True)))


def _parts(cell: Cell) -> dict[str, object]:
    if not isinstance(cell, Estimate):
        return {"": cell.strip() if isinstance(cell, str) else cell}
    low, high = cell.interval or (None, None)
    parts = {"": cell.value, ", SD": cell.spread, ", low": low, ", high": high}
    return {suffix: round(value, cell.digits + 2) for suffix, value in parts.items() if value is not None}
