"""The model card that goes with an exported release. It says nothing of what a site withheld."""

from collections import Counter
from collections.abc import Sequence

from fedslide.common.encoders.table import ENCODERS
from fedslide.common.model import Model
from fedslide.common.output.pages import render_page
from fedslide.common.output.tables import Cell, Estimate, Table
from fedslide.common.sums.batches import BatchName
from fedslide.server.history.records import ReleaseNote


def render_card(model: Model, note: ReleaseNote, withdrawn: Sequence[BatchName]) -> str:
    sites_with = Counter(
        name for name, _ in {((b.offer.task, label), b.site) for b in note.batches for label in b.offer.patients}
    )
    classes: list[list[Cell]] = [
        [*name, patients, sites_with[name]] for name, patients in zip(model.classes, model.patients, strict=True)
    ]
    scores: list[list[Cell]] = [
        [
            task,
            score.patients if score else 0,
            Estimate(100 * score.accuracy if score else None),
            "" if score else "unchecked: too few patients",
        ]
        for task, score in note.scores.items()
    ]
    policies: list[list[Cell]] = [
        [batch.site, batch.offer.number, batch.offer.task, batch.patients, str(batch.offer.policy or "not recorded")]
        for batch in note.batches
    ]
    encoder = ENCODERS.get(model.spec.encoder or "")
    return render_page(
        "fedslide.server",
        "card.html.jinja",
        model=model,
        note=note,
        withdrawn=withdrawn,
        licence=encoder.licence if encoder else "not known to fedslide; ask the encoder's maker",
        classes=Table(["Task", "Class", "Training patients", "Sites"], classes),
        scores=Table(["Task", "Validation patients", "ACC", "Note"], scores),
        policies=Table(["Site", "Batch", "Task", "Training patients", "Policy"], policies),
    )
