"""The marks that people and programs write where a value is missing."""

import re
from collections.abc import Collection

from fedslide.common.tasks.task import plain

DASHES = ("-", "--", "---", "\u2013", "\u2014")
MARKS = frozenset(
    {
        *("", "na", "n/a", "n.a.", "n.a", "n/d", "nan", "<na>", "nat", "null", "\\n", "nil", "?", ".", *DASHES),
        *("missing", "unknown", "unk", "pending", "discrepancy", "(blank)", "na character"),
        *(f"not {done}" for done in ("available", "applicable", "reported", "evaluated", "assessed", "done")),
        *("#n/a", "#na", "#value!", "#ref!", "#div/0!", "#name?", "#null!", "#num!", "#spill!", "#nv"),
    }
)
DEGREES = r"(?i)\b(minimal|mild|moderate|marked|severe|weak|strong|low|high|focal|diffuse|extensive|partial|present)\b"


def is_missing(cell: str) -> bool:
    """The GDC writes `'--`, and TCGA `[Not Available]`."""
    mark = plain(cell).lstrip("'").strip("[]")
    return (mark.replace("_", " ").strip() or mark) in MARKS


def missing_among(cells: Collection[str]) -> set[str]:
    """Those of a column's cells that are no answer. Two marks are also answers, and the other cells tell which."""
    answers = {cell for cell in cells if not is_missing(cell)}
    missing = set(cells) - answers - ({"-", "\u2013"} if any("+" in answer for answer in answers) else set())
    # Python writes None. Beside "Focal" and "Extensive" it is an answer.
    return missing if any(re.search(DEGREES, answer) for answer in answers) else missing | ({"None"} & answers)


def may_be_a_class(mark: str, cells: Collection[str]) -> bool:
    """Beside "Chemotherapy" or "Tumour", nothing tells what None is."""
    return mark == "None" and any(
        c.istitle() and c.isalpha() and not is_missing(c) for c in set(cells) - {mark} if c[2:]
    )
