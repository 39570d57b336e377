"""One answer for each patient."""

from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path

from fedslide.client.answers.judge import Answer, Judge
from fedslide.client.cohorts.cohort import slide_id_in
from fedslide.client.cohorts.label_table import find_table, read_label_table
from fedslide.client.cohorts.missing import is_missing
from fedslide.client.cohorts.slide import patient_key
from fedslide.common.runtime.errors import refuse


def read_patients(path: Path, slide_ids: Collection[str]) -> dict[str, str]:
    """Each slide's patient, from a table or from a cohort's."""
    table = read_label_table(find_table(path) if path.is_dir() else path, required=("slide_id", "patient_id"))
    patients: dict[str, str] = {}
    spellings: dict[str, str] = {}
    problems = []
    for row in table.rows:
        slide_id, written = slide_id_in(row), row.cells["patient_id"]
        patient = spellings.setdefault(patient_key(written), written)
        if not is_missing(patient) and slide_id in slide_ids and patients.setdefault(slide_id, patient) != patient:
            problems.append(
                f"{table.place(row)}: slide {slide_id!r} has another patient in an earlier row. Remove one."
            )
    missing = [
        f"{table.path} gives no patient_id for slide {name!r}. Add it." for name in slide_ids if name not in patients
    ]
    refuse(problems + missing)
    return patients


def answer_patients(judge: Judge, answers: Sequence[Answer], patients: Mapping[str, str]) -> list[Answer]:
    """Each answer's `slide_id` is its patient's id."""
    by_patient = defaultdict(list)
    for answer in answers:
        by_patient[patients[answer.slide_id]].append(answer)
    return [judge.patient(patient, own) for patient, own in by_patient.items()]
