"""Commands that work on a hospital's own slides."""

import sys
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated

import typer

from fedslide.cli.options import Device, Out
from fedslide.common.errors import PROBLEMS_SHOWN


def predict(
    model: Annotated[Path, typer.Argument(help="A model's .safetensors file.")],
    inputs: Annotated[list[Path], typer.Argument(metavar="FEATURES_OR_FOLDER...")],
    out: Out,
    task: Annotated[str | None, typer.Option(metavar="NAME", help="Answer among this task's classes only.")] = None,
    device: Device = "auto",
) -> None:
    """Give each slide's subtype and its probability."""
    from fedslide.client.predict import predict

    answers = predict(model, inputs, out, task=task, device=device)
    _finish([(answer.status, answer.reason) for answer in answers], out / "predictions.csv")


def _finish(outcomes: Sequence[tuple[str, str]], table: Path) -> None:
    failures = [reason for status, reason in outcomes if status == "failed"]
    for reason in failures[:PROBLEMS_SHOWN]:
        print(reason, file=sys.stderr)
    counts = Counter(status for status, _ in outcomes)
    print(f"{', '.join(f'{count} {status}' for status, count in counts.most_common())}. See {table}")
    if failures:
        raise typer.Exit(1)
