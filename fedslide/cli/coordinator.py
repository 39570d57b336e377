"""The consortium lead's commands."""

from pathlib import Path
from typing import Annotated

import typer

from fedslide.cli.options import (
    Changes,
    Encoder,
    FeaturesFrom,
    InputSize,
    Json,
    Macenko,
    Seed,
    Tiling,
    given,
    parse_changes,
)
from fedslide.cli.output import print_section
from fedslide.common.runtime.errors import InputError

app = typer.Typer(help="Run a federation.", no_args_is_help=True, rich_markup_mode=None)
Folder = Annotated[Path, typer.Argument(metavar="DIR", help="The coordinator's folder.")]
Gather = Annotated[
    float | None, typer.Option("--gather", metavar="SECONDS", help="How long a batch waits for others. At first 20.")
]
Patience = Annotated[
    float | None,
    typer.Option("--patience", metavar="SECONDS", help="How long a stage waits for a lost site. At first 600."),
]
Answer = Annotated[
    float | None,
    typer.Option("--longest-answer", metavar="SECONDS", help="How long a site may work on one request. At first 6 h."),
]
Quorum = Annotated[
    float | None, typer.Option(metavar="SHARE", help="The share of sites that a stage needs. At first 0.5.")
]


def _timing(
    gather: float | None, patience: float | None, answer: float | None, quorum: float | None
) -> dict[str, object]:
    return given(gather_seconds=gather, patience_seconds=patience, answer_seconds=answer, quorum=quorum)


@app.command()
def init(
    folder: Folder,
    address: Annotated[str, typer.Option(metavar="HOST:PORT", help="Where the sites will reach this coordinator.")],
    encoder: Encoder = None,
    features_from: FeaturesFrom = None,
    tiling: Tiling = None,
    macenko: Macenko = False,
    input_size: InputSize = None,
    method: Annotated[
        str, typer.Option(metavar="NAME", help="fedslide, adafgrad, statistics, scda or simpleshot.")
    ] = "fedslide",
    changes: Changes = None,
    seed: Seed = 0,
    gather: Gather = None,
    patience: Patience = None,
    answer: Answer = None,
    quorum: Quorum = None,
    certificate: Annotated[Path | None, typer.Option(metavar="FILE", help="The institution's own certificate.")] = None,
    key: Annotated[Path | None, typer.Option(metavar="FILE", help="That certificate's key.")] = None,
    authority: Annotated[
        Path | None, typer.Option(metavar="FILE", help="The certificate that it descends from.")
    ] = None,
) -> None:
    """Make a coordinator's folder, its certificates and its invitation."""
    from fedslide.common.daemon.identity import fingerprint
    from fedslide.server.daemon.folder import INVITATION, choose_origin, create

    own = (authority, certificate, key) if authority and certificate and key else None
    if own is None and (authority or certificate or key):
        raise InputError("Give --certificate, --key and --authority together, or none of them.")
    origin = choose_origin(encoder, features_from, tiling, macenko, input_size)
    settings, timing = parse_changes(changes), _timing(gather, patience, answer, quorum)
    invitation = create(
        folder, address, origin, method=method, changes=settings, seed=seed, timing=timing, own_certificates=own
    )
    print(f"Send {folder / INVITATION} to each hospital. Its fingerprint is {fingerprint(invitation.authority)}.")
    from fedslide.common.methods.protocol import UNBOUNDED
    from fedslide.common.methods.table import METHODS

    if not METHODS[method].heads_under_noise():
        print(f"{method} {UNBOUNDED}. No stage will start until every site has chosen --epsilon none.")


@app.command()
def admit(folder: Folder, request: Annotated[Path, typer.Argument(help="A site's request.toml.")]) -> None:
    """Let a site in."""
    from fedslide.common.daemon.identity import fingerprint
    from fedslide.server.daemon.folder import admit

    member = admit(folder, request)
    print(f"Admitted {member.name}. Its key's fingerprint is {fingerprint(member.public_key)}.")


@app.command()
def add_task(folder: Folder, task: Annotated[str, typer.Argument(metavar="NAME_OR_TOML")]) -> None:
    """Add a task, or give one more classes."""
    from fedslide.server.daemon.folder import add_task

    added = add_task(folder, task)
    print(f"The task {added.name} has the classes {', '.join(added.classes)}.")


@app.command()
def run(
    folder: Folder,
    listen: Annotated[
        str | None, typer.Option(metavar="HOST:PORT", help="Where to bind, if not the address's port.")
    ] = None,
    gather: Gather = None,
    patience: Patience = None,
    answer: Answer = None,
    quorum: Quorum = None,
) -> None:
    """Serve the federation until stopped."""
    from fedslide.common.daemon.supervisor import start_logging
    from fedslide.server.daemon.run import run

    start_logging()
    run(folder, listen, _timing(gather, patience, answer, quorum))


@app.command()
def status(folder: Folder, json: Json = False) -> None:
    """Show who is connected, what is running or waiting, and each release's scores."""
    from fedslide.server.daemon.status import read_status

    found = read_status(folder)
    if json:
        print(found.model_dump_json(indent=1))
        return
    state = "running" if found.running else "not running"
    print(f"Coordinator at {found.address}: {state}. Newest release: {found.release or 'none'}.")
    if found.releases:
        epsilon = found.releases[-1].epsilon
        exact = "It holds sums without noise, which no privacy promise covers."
        print(f"It is private: all its sums are noised, at ε = {epsilon:g}." if found.private else exact)
    print(f"Tasks: {', '.join(found.tasks) or 'none yet; add one with add-task'}.")
    if stage := found.stage:
        awaited = f" Waiting for {', '.join(stage.awaited)}." if stage.awaited else ""
        print(
            f"Stage {stage.number}, {stage.round} of {stage.rounds} rounds done: {', '.join(stage.batches)}.{awaited}"
        )
        if stage.warning:
            print(f"It has {stage.warning}.")
    states = [
        (s.name, "revoked" if s.revoked else "connected" if s.connected else "not connected", s.key)
        for s in found.sites
    ]
    print_section(("Site", "State", "Key"), states)
    print_section(("Waiting", "Task", "Why"), [(entry.site, entry.task, entry.reason) for entry in found.waiting])
    print_section(("Held, until `retry`", "Task", "Why"), [(hold.name, hold.task, hold.reason) for hold in found.held])
    remarks = [(release.number, release.remark) for release in found.releases if release.remark]
    remarks += [
        (r.number, f"still holds the withdrawn {', '.join(r.withdrawn)}") for r in found.releases if r.withdrawn
    ]
    print_section(("Release", "Note"), sorted(remarks))
    scores = [
        (
            release.number,
            task,
            f"unchecked: {score}" if isinstance(score, str) else f"{score.accuracy:.1%} of {score.patients} patients",
        )
        for release in found.releases
        for task, score in release.scores.items()
    ]
    print_section(("Release", "Task", "Validation accuracy"), scores)
    print_section(("Problems",), [(problem,) for problem in found.problems])


@app.command()
def export(
    folder: Folder,
    out: Annotated[Path, typer.Option(metavar="MODEL", help="The file to write.")],
    release: Annotated[int | None, typer.Option(metavar="N", help="By default the newest.")] = None,
) -> None:
    """Write a release as one model file, with its model card."""
    from fedslide.server.daemon.releases import card_file, export

    print(f"Wrote release {export(folder, out, release)} to {out}, and its model card to {card_file(out)}.")


@app.command()
def revoke(folder: Folder, site: str) -> None:
    """Shut a site out. What it has already taught stays in the model."""
    from fedslide.server.daemon.folder import revoke

    revoke(folder, site)
    print(f"Revoked {site}.")


@app.command()
def withdraw(
    folder: Folder,
    site: str,
    rebuild: Annotated[
        bool, typer.Option("--rebuild", help="Under noise: train again without it, from the others' budgets.")
    ] = False,
) -> None:
    """Shut a site out, and take all that it has taught out of the model."""
    from fedslide.server.daemon.releases import withdraw

    releases, rebuilds, is_charged = withdraw(folder, site, rebuild)
    print(f"Withdrew {site}, and deleted its statistics and references. Its patients are never used again.")
    if releases:
        then = " `run` makes one without it." if rebuilds else ""
        print(f"Releases that still hold it: {', '.join(map(str, releases))}.{then}")
    if is_charged:
        choice = "" if rebuilds else " To rebuild, run this again with --rebuild."
        print(
            "Its part of noised totals cannot be subtracted, and its own ε bounds what they tell. Rebuilding without "
            "it is charged to what the other sites' patients have left of their budgets, which gives a much worse "
            f"model unless those sites first grant more with `site policy --epsilon`.{choice}"
        )


@app.command()
def rollback(folder: Folder, release: int) -> None:
    """Return to an earlier release. The sites follow, and later batches are held."""
    from fedslide.server.daemon.releases import roll_back

    print(f"Release {roll_back(folder, release)} is release {release} again. `status` lists the batches now held.")


@app.command()
def retry(
    folder: Folder, names: Annotated[list[str] | None, typer.Argument(metavar="[SITE_OR_BATCH]...")] = None
) -> None:
    """Let held sites or batches, such as North/2, into the next stage. Without names, all of them."""
    from fedslide.server.daemon.releases import retry

    print(f"No longer held: {', '.join(retry(folder, names or ()))}.")


@app.command()
def backup(folder: Folder, out: Annotated[Path, typer.Option(metavar="DIR2", help="A new folder.")]) -> None:
    """Copy the folder, whether or not the daemon runs. To restore, run the coordinator on the copy."""
    from fedslide.server.daemon.folder import back_up

    back_up(folder, out)
    print(f"Copied to {out}. It holds the coordinator's key: protect it like the original.")
