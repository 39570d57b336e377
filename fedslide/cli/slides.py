"""Commands that work on a hospital's own slides."""

import sys
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated

import typer

from fedslide.cli.options import (
    AllowedEncoder,
    Cohort,
    Device,
    Encoder,
    FeaturesFrom,
    InputSize,
    Macenko,
    Mpp,
    Out,
    Seed,
    SiteColumn,
    Tiling,
    existing,
)
from fedslide.cli.output import print_table
from fedslide.common.encoders.table import DEFAULT_ENCODER
from fedslide.common.runtime.errors import PROBLEMS_SHOWN

Model = Annotated[Path, typer.Argument(callback=existing, help="A model's .safetensors file, or a site's folder.")]


def extract(
    slides: Annotated[list[Path], typer.Argument(metavar="SLIDE_OR_FOLDER...", callback=existing)],
    out: Out,
    encoder: Encoder = None,
    tiling: Tiling = None,
    mpp: Mpp = None,
    macenko: Macenko = False,
    input_size: InputSize = None,
    device: Device = "auto",
    fp32: Annotated[bool, typer.Option("--fp32", help="Never use reduced precision.")] = False,
    overwrite: Annotated[bool, typer.Option("--overwrite", help="Replace bags made with other settings.")] = False,
) -> None:
    """Turn slides into bags of features. Run it again to resume, or several times at once to share the work."""
    from fedslide.client.extraction.extract import extract

    outcomes = extract(
        slides,
        out,
        encoder=encoder or DEFAULT_ENCODER,
        tiling=tiling,
        mpp=mpp,
        macenko=macenko,
        input_size=input_size,
        device=device,
        fp32=fp32,
        overwrite=overwrite,
    )
    _finish(
        [(outcome.status, outcome.reason) for outcome in outcomes], f"{out / 'summary.csv'} and {out / 'tissue.html'}"
    )


def predict(
    model: Model,
    inputs: Annotated[list[Path], typer.Argument(metavar="SLIDE_OR_FEATURES_OR_FOLDER...", callback=existing)],
    out: Out,
    task: Annotated[str | None, typer.Option(metavar="NAME", help="Answer among this task's classes only.")] = None,
    features_from: FeaturesFrom = None,
    encoder: AllowedEncoder = None,
    mpp: Mpp = None,
    device: Device = "auto",
    slides: Annotated[Path | None, typer.Option(metavar="DIR", help="The bags' slides, to draw heatmaps on.")] = None,
    patients: Annotated[
        Path | None, typer.Option(metavar="TABLE", help="With slide_id and patient_id, for an answer a patient.")
    ] = None,
    heatmaps: Annotated[bool, typer.Option(help="Draw a heatmap wherever there are coordinates.")] = True,
) -> None:
    """Give each slide's subtype, its probability and a heatmap, or say why not to trust them."""
    from fedslide.client.answers.predict import predict

    answers = predict(
        model,
        inputs,
        out,
        task=task,
        features_from=features_from,
        encoder=encoder,
        mpp=mpp,
        device=device,
        slides=slides,
        patients=patients,
        heatmaps=heatmaps,
    )
    _finish(
        [(answer.status, answer.reason) for answer in answers],
        f"{out / 'predictions.csv'} and {out / 'predictions.html'}",
    )


def evaluate(
    model: Model,
    data: Cohort,
    out: Out,
    site_column: SiteColumn = None,
    features_from: FeaturesFrom = None,
    encoder: AllowedEncoder = None,
    seed: Seed = 0,
    device: Device = "auto",
) -> None:
    """Score a model on labelled slides that it has never seen."""
    from fedslide.client.evaluation.evaluate import evaluate
    from fedslide.client.evaluation.report import score_table

    found = evaluate(
        model,
        data,
        out,
        site_column=site_column,
        features_from=features_from,
        encoder=encoder,
        seed=seed,
        device=device,
    )
    table = score_table(found)
    print_table(table.headings[:7], (list(map(str, row[:7])) for row in table.rows), 1)
    for slide_id, reason in list(found.left_out.items())[:PROBLEMS_SHOWN]:
        print(f"Left out {slide_id}: {reason}", file=sys.stderr)
    print(f"{len(found.left_out)} slides were left out. " * bool(found.left_out) + f"Report: {out / 'evaluation.html'}")
    if found.failed:
        raise typer.Exit(1)


def adapt(
    model: Model,
    data: Cohort,
    out: Annotated[Path, typer.Option(metavar="MODEL2", help="The file to write.")],
    features_from: FeaturesFrom = None,
    encoder: AllowedEncoder = None,
    device: Device = "auto",
) -> None:
    """Fit a released model to this hospital, with a few labelled slides a class. Nothing is sent anywhere."""
    from fedslide.client.answers.adapt import adapt

    adapt(model, data, out, features_from=features_from, encoder=encoder, device=device)
    print(f"Wrote {out}. It holds data of this hospital's patients and is marked local: do not share it.")


def _finish(outcomes: Sequence[tuple[str, str]], files: str) -> None:
    failures = [reason for status, reason in outcomes if status == "failed"]
    for reason in failures[:PROBLEMS_SHOWN]:
        print(reason, file=sys.stderr)
    counts = Counter(status for status, _ in outcomes)
    print(f"{', '.join(f'{count} {status}' for status, count in counts.most_common())}. See {files}")
    if failures:
        raise typer.Exit(1)
