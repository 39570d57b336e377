"""What an evaluation found, and the files that show it."""

from collections.abc import Mapping, Sequence
from pathlib import Path

from fedslide.client.evaluation.figures import confusion, draw_group
from fedslide.client.evaluation.measures import Cases, Score, Scores
from fedslide.common.model import Model
from fedslide.common.output.pages import render_page
from fedslide.common.output.progress import tracked
from fedslide.common.output.tables import Cell, Estimate, Table
from fedslide.common.questions.scores import ABSTENTION_HEADINGS
from fedslide.common.storage.files import write_file, write_table
from fedslide.common.storage.records import Record


class Evaluation(Record):
    data: str
    release: int
    synthetic: bool
    """The model learned from synthetic data."""
    overall: Scores
    by_task: dict[str, Scores]
    by_site: dict[str, Scores]
    left_out: dict[str, str]
    """Why, by slide id."""
    failed: int


def score_table(evaluation: Evaluation) -> Table:
    def estimate(score: Score | None, digits: int = 1) -> Estimate:
        return Estimate(score.value, interval=score.interval, digits=digits) if score else Estimate(None)

    groups = {
        "all": evaluation.overall,
        **{f"task {name}": scores for name, scores in evaluation.by_task.items()},
        **{f"site {name}": scores for name, scores in evaluation.by_site.items()},
    }
    rows: list[list[Cell]] = [
        [
            *(
                name,
                scores.slides,
                scores.patients,
                estimate(scores.acc),
                estimate(scores.bacc),
                estimate(scores.auc, 3),
            ),
            *(Estimate(scores.abstention[key], digits=3 if key == "ece" else 1) for key in ABSTENTION_HEADINGS),
        ]
        for name, scores in groups.items()
    ]
    return Table(["Group", "Slides", "Patients", "ACC", "bACC", "AUC", *ABSTENTION_HEADINGS.values()], rows)


def write_report(
    out: Path, evaluation: Evaluation, model: Model, groups: Mapping[str, Cases], classes: Sequence[str]
) -> None:
    """`groups` are named as in the table, with all the slides first."""
    table = score_table(evaluation)
    write_file(out / "evaluation.json", evaluation.model_dump_json(indent=1))
    table.write(out / "scores.csv", evaluation.data)
    counts = (
        (name, classes[truth], classes[answer], int(matrix[truth, answer]))
        for name, cases in groups.items()
        for matrix in [confusion(cases, len(classes))]
        for truth, answer in zip(*matrix.nonzero(), strict=True)
    )
    write_table(out / "confusion.csv", ("group", "truth", "answer", "slides"), counts)
    figures = {name: draw_group(cases, classes, model.synthetic) for name, cases in tracked(groups.items(), "Drawing")}
    page = render_page(
        "fedslide.client", "evaluation.html.jinja", evaluation=evaluation, model=model, table=table, figures=figures
    )
    write_file(out / "evaluation.html", page)
