"""The model card that goes with an exported release. It counts no one site's patients."""

from collections.abc import Sequence

from fedslide.common.encoders.table import ENCODERS
from fedslide.common.model import Model
from fedslide.common.output.pages import render_page
from fedslide.common.output.tables import Cell, Estimate, Table
from fedslide.common.sums.batches import BatchName, Offer
from fedslide.server.history.records import ReleaseNote


def render_card(model: Model, note: ReleaseNote, withdrawn: Sequence[BatchName]) -> str:
    classes: list[list[Cell]] = [
        [*name, patients] for name, patients in zip(model.classes, model.patients, strict=True)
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
        [batch.site, batch.offer.number, batch.offer.task, _protection(batch.offer)] for batch in note.batches
    ]
    encoder = ENCODERS.get(model.spec.encoder or "")
    return render_page(
        "fedslide.server",
        "card.html.jinja",
        model=model,
        note=note,
        withdrawn=withdrawn,
        licence=encoder.licence if encoder else "not known to fedslide; ask the encoder's maker",
        classes=Table(["Task", "Class", "Training patients"], classes),
        scores=Table(["Task", "Validation patients", "ACC", "Note"], scores),
        policies=Table(["Site", "Batch", "Task", "Policy"], policies),
    )


def _protection(offer: Offer) -> str:
    return str(offer.policy or "not recorded") if offer.patients else "every sum is noised"
