"""The `fedslide` command. Each command imports its work when it runs, so that `--help` is instant."""

import atexit
import errno
import gc
import io
import sqlite3
import sys
from pathlib import Path
from typing import Annotated

import typer

import fedslide
from fedslide.cli import coordinator, research, site, slides
from fedslide.cli.options import existing
from fedslide.common.runtime.errors import InputError
from fedslide.common.runtime.plugins import load_plugin

app = typer.Typer(
    help="Federated, lifelong learning on pathology whole-slide images.",
    no_args_is_help=True,
    add_completion=False,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
)
app.command()(research.demo)
app.command()(slides.extract)
app.command()(research.simulate)
app.command()(research.centres)
app.command()(slides.predict)
app.command()(slides.evaluate)
app.command()(slides.adapt)
app.add_typer(coordinator.app, name="coordinator")
app.add_typer(site.app, name="site")


def _print_version(wanted: bool) -> None:
    if wanted:
        print(f"fedslide {fedslide.__version__}")
        raise typer.Exit


@app.callback()
def _start(
    _: Annotated[bool, typer.Option("--version", callback=_print_version, help="Show the version and exit.")] = False,
    plugin: Annotated[
        list[Path] | None,
        typer.Option(metavar="FILE.py", callback=existing, help="Run a file that adds a model's network or head."),
    ] = None,
) -> None:
    from fedslide.common.output.progress import show_progress

    show_progress()
    for file in plugin or ():
        load_plugin(file)


def main() -> None:
    atexit.register(gc.freeze)  # Searching PyTorch's objects for cycles at the very end takes half a second.
    if isinstance(sys.stdout, io.TextIOWrapper):  # A name may hold letters that the terminal lacks.
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        app(prog_name="fedslide")
    except InputError as error:
        print(error, file=sys.stderr)
        sys.exit(2)
    except sqlite3.OperationalError as error:
        print(f"The state cannot be read or written ({error}). Check the disk's free space.", file=sys.stderr)
        sys.exit(2)
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EACCES, errno.EROFS, errno.EISDIR):
            raise
        print(
            f"{error.filename or 'A file'}: {error.strerror}. Put that right, and run the command again.",
            file=sys.stderr,
        )
        sys.exit(2)
