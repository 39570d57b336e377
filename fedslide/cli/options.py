"""Options that several commands share."""

from pathlib import Path
from typing import Annotated, TypeVar

import typer

from fedslide.common.encoders.table import DEFAULT_ENCODER, ENCODERS
from fedslide.common.encoders.tilings import TILINGS
from fedslide.common.runtime.errors import InputError
from fedslide.common.storage.files import check_exists, check_writable

Paths = TypeVar("Paths", Path, list[Path], None)


def existing(paths: Paths) -> Paths:
    """A mistyped path is reported at once, before PyTorch has been imported."""
    for path in paths if isinstance(paths, list) else [paths]:
        if path is not None:
            check_exists(path)
    return paths


def writable(folder: Path) -> Path:
    check_writable(folder)
    return folder


Out = Annotated[Path, typer.Option(metavar="DIR", callback=writable, help="The folder to write to.")]
Device = Annotated[
    str, typer.Option(metavar="D", help="auto, cpu, cuda or cuda:N. extract and simulate take several: cuda:0,cuda:1.")
]
Seed = Annotated[int, typer.Option(metavar="N", help="Seeds every random draw.")]
Encoder = Annotated[
    str | None, typer.Option(metavar="NAME", help=f"{', '.join(ENCODERS)}, or a folder. By default {DEFAULT_ENCODER}.")
]
AllowedEncoder = Annotated[
    str | None,
    typer.Option("--encoder", metavar="NAME", help="Needed for slides only if the encoder is titan or a folder."),
]
Cohort = Annotated[
    Path, typer.Option(metavar="COHORT", callback=existing, help="A folder with labels.csv and slides/ or features/.")
]
ScenarioTiling = Annotated[
    str | None, typer.Option(metavar="|".join(TILINGS), help="By default the scenario's, or the encoder's.")
]
Tiling = Annotated[str | None, typer.Option(metavar="|".join(TILINGS), help="By default the encoder's.")]
Macenko = Annotated[bool, typer.Option("--macenko", help="Normalise stains before encoding.")]
InputSize = Annotated[int | None, typer.Option(metavar="PIXELS", help="A smaller input for resnet50 or dinov2-small.")]
Mpp = Annotated[
    float | None, typer.Option(metavar="X", help="The slides' microns per pixel, in place of what they state.")
]
FeaturesFrom = Annotated[str | None, typer.Option(metavar="NAME", help="Declare what made another tool's bags.")]
SiteColumn = Annotated[str | None, typer.Option(metavar="NAME", help="The column of sites, if not site.")]
Json = Annotated[bool, typer.Option("--json", help="Print JSON.")]
Changes = Annotated[list[str] | None, typer.Option("--set", metavar="KEY=VALUE", help="Change a training setting.")]


def parse_changes(changes: list[str] | None) -> dict[str, str]:
    if malformed := [change for change in changes or () if "=" not in change]:
        raise InputError(f"--set {malformed[0]} has no value. Write it like --set rounds=10.")
    return dict(change.split("=", 1) for change in changes or ())


def parse_epsilon(text: str | None) -> float | None:
    from fedslide.common.privacy.accountant import check_epsilon

    return None if text is None or text.strip().lower() == "none" else check_epsilon(text)


def given(**values: object) -> dict[str, object]:
    return {name: value for name, value in values.items() if value is not None}
