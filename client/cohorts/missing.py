"""The marks that people and programs write where a value is missing."""

from collections.abc import Collection

from fedslide.common.tasks.task import plain

MARKS = frozenset(
    {
        *(
            "",
            "na",
            "n/a",
            "n.a.",
            "n.a",
            "nan",
            "<na>",
            "nat",
            "null",
            "\\n",
            "nil",
            "?",
            ".",
            "-",
            "--",
            "---",
            "\u2013",
            "\u2014",
        ),
        *("missing", "unknown", "not available", "not applicable", "not reported", "not evaluated", "discrepancy"),
        *("#n/a", "#na", "#value!", "#ref!", "#div/0!", "#name?", "#null!", "#num!", "#spill!", "#nv"),
    }
)


def is_missing(cell: str) -> bool:
    """The GDC writes `'--`, and TCGA `[Not Available]`."""
    return plain(cell).lstrip("'").strip("[]") in MARKS


def missing_among(cells: Collection[str]) -> set[str]:
    """Those of a column's cells that are no answer. Two marks are also words, and the other cells tell which."""
    answers = {cell for cell in cells if not is_missing(cell)}
    missing = set(cells) - answers - ({"-"} if "+" in answers else set())
    # Python writes None. Beside "Focal" and "Extensive" it is an answer.
    return missing | (
        {"None"} & answers if not any(cell.istitle() and len(cell) > 2 for cell in answers - {"None"}) else set()
    )
