"""Answers as a table, and as a page."""

from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path

from fedslide.client.answers.heatmaps import Pictures
from fedslide.client.answers.judge import Answer
from fedslide.common.model import Model
from fedslide.common.output.pages import render_page
from fedslide.common.storage.files import write_file, write_table

COLUMNS = ("predicted_task", "predicted_label", "probability", "status", "reason")
DOUBTFUL_FIRST = ("failed", "empty", "unfamiliar", "uncertain", "ok")
# A browser would choke on more. The others' pictures are in their folders.
PICTURED_ON_THE_PAGE = 1000


def write_answers(
    path: Path, id_column: str, answers: Sequence[Answer], model: Model, extra: Mapping[str, Sequence[object]] = {}
) -> None:
    names = list(map(str, model.classes))
    rows = (
        [
            a.slide_id,
            *(getattr(a, column) for column in COLUMNS),
            *(values[row] for values in extra.values()),
            *map(a.probabilities.get, names),
        ]
        for row, a in enumerate(answers)
    )
    write_table(path, (id_column, *COLUMNS, *extra, *names), rows)


def write_page(
    path: Path,
    model: Model,
    task: str | None,
    answers: Sequence[Answer],
    patients: Sequence[Answer],
    pictures: Mapping[str, Pictures],
) -> None:
    def ordered(found: Sequence[Answer]) -> list[Answer]:
        return sorted(found, key=lambda answer: (DOUBTFUL_FIRST.index(answer.status), answer.probability or 0))

    pictured = [answer.slide_id for answer in ordered(answers) if answer.slide_id in pictures]
    page = render_page(
        "fedslide.client",
        "predictions.html.jinja",
        model=model,
        task=task,
        answers=ordered(answers),
        patients=ordered(patients),
        pictures={name: pictures[name] for name in pictured[:PICTURED_ON_THE_PAGE]},
        not_pictured=len(pictured[PICTURED_ON_THE_PAGE:]),
        counts=Counter(answer.status for answer in ordered(answers)),
        statuses=DOUBTFUL_FIRST,
    )
    write_file(path, page)
