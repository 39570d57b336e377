"""Options that several commands share."""

from pathlib import Path
from typing import Annotated

import typer

from fedslide.common.errors import InputError

Out = Annotated[Path, typer.Option(metavar="DIR", help="The folder to write to.")]
Device = Annotated[str, typer.Option(metavar="D", help="auto, cpu, cuda or cuda:N.")]
Seed = Annotated[int, typer.Option(metavar="N", help="Seeds every random draw.")]
Changes = Annotated[list[str] | None, typer.Option("--set", metavar="KEY=VALUE", help="Change a training setting.")]


def parse_changes(changes: list[str] | None) -> dict[str, str]:
    if malformed := [change for change in changes or () if "=" not in change]:
        raise InputError(f"--set {malformed[0]} has no value. Write it like --set rounds=10.")
    return dict(change.split("=", 1) for change in changes or ())
