"""Finding who the patients are. A patient who passes for two may end up on both sides of a split."""

import math
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence

from fedslide.client.cohorts.label_table import OTHER_NAMES, Row
from fedslide.client.cohorts.slide import patient_key
from fedslide.common.tasks.task import plain

PERSON = r"patient|case|subject|participant|donor|person|individual|proband|\b(pat|pt|pid|mrn|nhs|ssn)(id)?\b"
ATTRIBUTE = r"\b(age|sex|gender|date|year|years|weight|height|count|type|status|group|stage|grade|race)\b"
MOST_SLIDES_EACH = 12


def one_spelling_each(written: Iterable[str]) -> dict[str, str]:
    """Each patient's id as it is first written, in capitals, by its key."""
    return {patient_key(spelling): spelling.upper() for spelling in reversed(list(written))}


def likely_patient_column(rows: Sequence[Row], columns: Iterable[str]) -> str | None:
    """One whose values each cover a few slides, and that its name or its agreement with the labels gives away."""
    labels = [plain(row.cells["label"]) for row in rows]
    same_by_chance = sum((count / len(labels)) ** 2 for count in Counter(labels).values()) if labels else 1
    for column in columns:
        if not column or column in (*OTHER_NAMES, "task", "fold", "mpp"):
            continue
        groups = defaultdict(list)
        for row, label in zip(rows, labels, strict=True):
            groups[patient_key(row.cells[column]) or row.cells["slide_id"]].append(label)
        if not max(8, len(rows) / MOST_SLIDES_EACH) <= len(groups) < len(rows):
            continue
        words = re.sub(r"[\W_]", " ", column)
        repeats = len(rows) - len(groups)
        agreeing = sum(Counter(own).most_common(1)[0][1] - 1 for own in groups.values())
        is_striking = agreeing >= 0.97 * repeats and agreeing * -math.log(same_by_chance) > math.log(1e4)
        is_small = max(map(len, groups.values())) <= MOST_SLIDES_EACH
        if not re.search(ATTRIBUTE, words) and (re.search(PERSON, words) or (is_striking and is_small)):
            return column
    return None
