"""Finding who the patients are. A patient who passes for two may end up on both sides of a split."""

import math
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence

from fedslide.client.cohorts.label_table import OTHER_NAMES, Row
from fedslide.client.cohorts.slide import patient_key
from fedslide.common.tasks.task import plain

PERSON = (
    r"patient|pa[czt]ient|subject|participant|donor|person|individual|proband|submitter|患者"
    r"|\b(pat|pt|pid|mrn|nhs|ssn)(id|nr|no|number)?\b"
)
CASE = r"case|accession|animal|\b(study|record) ?(id|nr|no|number)\b"
ATTRIBUTE = (
    r"\b(age|sex|gender|date|year|years|weight|height|count|type|status|group|stage|grade|race"
    r"|cohort|arm|control|site|centre|center|outcome|diagnosis)\b"
)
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
        if not max(3, len(rows) / MOST_SLIDES_EACH) <= len(groups) < len(rows):
            continue
        words = re.sub(r"[\W_]", " ", column)
        repeats = len(rows) - len(groups)
        agreeing = sum(Counter(own).most_common(1)[0][1] - 1 for own in groups.values())
        is_striking = agreeing >= 0.97 * repeats and agreeing * -math.log(same_by_chance) > math.log(1e4)
        is_small = len(groups) >= 8 and max(map(len, groups.values())) <= MOST_SLIDES_EACH
        if not re.search(ATTRIBUTE, words) and (re.search(f"{PERSON}|{CASE}", words) or (is_striking and is_small)):
            return column
    return None


def wider_patient_column(rows: Sequence[Row], columns: Iterable[str]) -> str | None:
    """One that is named like a person's id and joins the table's patients, as an MRN joins one person's cases."""
    for column in columns:
        words = re.sub(r"[\W_]", " ", column)
        if column != "patient_id" and re.search(PERSON, words) and not re.search(ATTRIBUTE, words):
            pairs = {(patient_key(row.cells["patient_id"]), patient_key(row.cells[column])) for row in rows}
            pairs = {(patient, other) for patient, other in pairs if other}
            patients, others = ({pair[side] for pair in pairs} for side in (0, 1))
            if len(pairs) == len(patients) > len(others) >= max(8, len(patients) / 3):
                return column
    return None
