"""Commands that work on a hospital's own slides."""

import sys
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated

import typer

from fedslide.cli.options import Device, Encoder, FeaturesFrom, InputSize, Macenko, Mpp, Out, Tiling
from fedslide.common.encoders.table import DEFAULT_ENCODER
from fedslide.common.errors import PROBLEMS_SHOWN


def extract(
    slides: Annotated[list[Path], typer.Argument(metavar="SLIDE_OR_FOLDER...")],
    out: Out,
    encoder: Encoder = None,
    tiling: Tiling = "regions",
    mpp: Mpp = None,
    macenko: Macenko = False,
    input_size: InputSize = None,
    device: Device = "auto",
    fp32: Annotated[bool, typer.Option("--fp32", help="Never use reduced precision.")] = False,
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
    )
    _finish(
        [(outcome.status, outcome.reason) for outcome in outcomes], f"{out / 'summary.csv'} and {out / 'tissue.html'}"
    )


def predict(
    model: Annotated[Path, typer.Argument(help="A model's .safetensors file, or a site's folder.")],
    inputs: Annotated[list[Path], typer.Argument(metavar="SLIDE_OR_FEATURES_OR_FOLDER...")],
    out: Out,
    task: Annotated[str | None, typer.Option(metavar="NAME", help="Answer among this task's classes only.")] = None,
    features_from: FeaturesFrom = None,
    encoder: Annotated[
        str | None,
        typer.Option(metavar="NAME", help="Needed for slides only if the model's encoder is titan or a folder."),
    ] = None,
    mpp: Mpp = None,
    device: Device = "auto",
) -> None:
    """Give each slide's subtype and its probability."""
    from fedslide.client.predict import predict

    answers = predict(
        model, inputs, out, task=task, features_from=features_from, encoder=encoder, mpp=mpp, device=device
    )
    _finish([(answer.status, answer.reason) for answer in answers], str(out / "predictions.csv"))


def _finish(outcomes: Sequence[tuple[str, str]], files: str) -> None:
    failures = [reason for status, reason in outcomes if status == "failed"]
    for reason in failures[:PROBLEMS_SHOWN]:
        print(reason, file=sys.stderr)
    counts = Counter(status for status, _ in outcomes)
    print(f"{', '.join(f'{count} {status}' for status, count in counts.most_common())}. See {files}")
    if failures:
        raise typer.Exit(1)
