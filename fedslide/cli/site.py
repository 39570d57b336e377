"""The hospital engineer's commands."""

import sys
import time
from json import dumps
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from fedslide.cli.options import AllowedEncoder, Cohort, Device, FeaturesFrom, Json, given, parse_epsilon
from fedslide.cli.output import print_section, print_table
from fedslide.client.batches.withheld import withheld

if TYPE_CHECKING:
    from fedslide.client.daemon.folder import SiteFolder

app = typer.Typer(help="Take part in a federation.", no_args_is_help=True, rich_markup_mode=None)
Folder = Annotated[Path, typer.Argument(metavar="DIR", help="The site's folder.")]

PerDirection = Annotated[
    int | None, typer.Option(metavar="N", help="Without noise: patients for each direction of scatter. At first 14.")
]
Budget = Annotated[
    str | None, typer.Option(metavar="E|none", help="Each patient's privacy budget for life, or no noise. At first 8.")
]


@app.command()
def init(
    folder: Folder,
    invitation: Annotated[Path, typer.Option(metavar="FILE", help="The coordinator's invitation.toml.")],
    name: Annotated[str, typer.Option("--name", metavar="NAME", help="What the federation will call this site.")],
    min_patients: Annotated[int, typer.Option(metavar="N", help="Without noise: the fewest patients in any sum.")] = 5,
    patients_per_direction: PerDirection = None,
    epsilon: Budget = None,
    encoder: AllowedEncoder = None,
) -> None:
    """Make a site's folder, its key and its request to join."""
    from fedslide.client.daemon.folder import REQUEST, create
    from fedslide.common.daemon.identity import fingerprint

    policy = given(min_patients=min_patients, patients_per_direction=patients_per_direction) | _budget(epsilon)
    request = create(folder, invitation, name, policy, encoder)
    print(f"The invitation's fingerprint is {request.federation}.")
    print(
        f"Send {folder / REQUEST} to the consortium lead. This site's fingerprint is {fingerprint(request.public_key)}."
    )


def _budget(epsilon: str | None) -> dict[str, object]:
    return {} if epsilon is None else {"epsilon": parse_epsilon(epsilon)}


@app.command()
def policy(
    folder: Folder,
    epsilon: Budget = None,
    pin: Annotated[
        list[str] | None, typer.Option(metavar="FINGERPRINT", help="Count only on pinned peers' noise. Repeatable.")
    ] = None,
    unpin: Annotated[bool, typer.Option("--unpin", help="Forget the pins so far.")] = False,
    new_counter: Annotated[
        bool, typer.Option("--new-counter", help="Replace a lost counter of spending, from this folder.")
    ] = False,
    patients_per_direction: PerDirection = None,
) -> None:
    """Show how much this site gives away, or change it."""
    from fedslide.client.daemon.folder import SiteFolder
    from fedslide.client.privacy.budget import open_counter
    from fedslide.common.privacy.accountant import DELTA

    site = SiteFolder(folder)
    pinned = [*(() if unpin else site.registry.profile.pinned), *(pin or ())]
    chosen = site.change_policy(given(patients_per_direction=patients_per_direction, pinned=pinned) | _budget(epsilon))
    if new_counter:
        open_counter(site.store, site.key, may_be_new=True)
    if chosen.epsilon is None:
        print(f"The policy: no noise, and so no privacy promise; {chosen.policy}.")
    else:
        print(f"The policy: each patient has ε = {chosen.epsilon:g} for life, at δ = {DELTA:g}.")
    if chosen.pinned:
        print(f"It counts on the noise of these peers alone: {', '.join(dict.fromkeys(chosen.pinned))}.")


@app.command()
def add(
    folder: Folder,
    task: str,
    data: Cohort,
    features_from: FeaturesFrom = None,
    one_slide_per_patient: Annotated[
        bool, typer.Option("--one-slide-per-patient", help="For a table without patient_id.")
    ] = False,
    new_class: Annotated[
        list[str] | None, typer.Option(metavar="LABEL", help="A class that the task has yet to gain.")
    ] = None,
    preview: Annotated[bool, typer.Option("--preview", help="Add nothing, and show what would be sent.")] = False,
) -> None:
    """Check a cohort, and contribute it to a task."""
    from fedslide.client.daemon.folder import SiteFolder

    site = SiteFolder(folder)
    from fedslide.client.daemon.intake import add_cohort

    added = add_cohort(site, task, data, features_from, one_slide_per_patient, new_class or (), preview)
    if added.preview:
        print(
            f"Nothing was added. Of {added.slides} slides, {'this' if added.preview.sent else 'nothing'} would leave."
        )
        print_section(("What", "Patients", "Size"), added.preview.sent)
        _print_spending(site)
        print_section(("Would wait", "Class", "Slides", "Why"), added.preview.withheld)
        return
    then = " The daemon will extract them." if added.to_extract else ""
    print(f"Added {added.slides} slides of {added.patients} patients to {added.task}.{then}")
    if added.already_there:
        print(f"{added.already_there} other slides are in a batch already.")
    if added.repeat_patients:
        use = "share those patients' budgets" if site.registry.profile.epsilon else "serve in the home model only"
        print(f"{added.repeat_patients} of them are of patients who are in a batch already. They {use}.")
    print_section(
        ("Waiting", "Class", "Slides", "Why"), [entry for entry in withheld(site.registry) if entry.task == added.task]
    )


@app.command()
def drop(folder: Folder, task: str) -> None:
    """Forget a task's slides that are in no batch yet."""
    from fedslide.client.daemon.folder import SiteFolder
    from fedslide.client.daemon.intake import drop_task

    print(f"Dropped {drop_task(SiteFolder(folder), task)} slides.")


@app.command()
def withdraw(folder: Folder, batch: Annotated[int, typer.Argument(help="Its number, as `status` shows it.")]) -> None:
    """Take a batch back. It is never used again and, if it left without noise, a release is made without it."""
    from fedslide.client.daemon.folder import SiteFolder

    taken = SiteFolder(folder).registry.take_back(batch)
    print(f"Took back batch {batch} of {taken.task}. The running daemon tells the coordinator.")
    if taken.private:
        print(
            "What it has added to noised totals stays in the model, and what its patients have spent is not refunded."
        )


@app.command()
def audit(
    folder: Folder,
    head: Annotated[
        str | None, typer.Option(metavar="HASH", help="A head noted earlier, which must still hold.")
    ] = None,
    json: Json = False,
) -> None:
    """List all that has left this site, and check that the list is whole."""
    from fedslide.client.daemon.folder import SiteFolder
    from fedslide.client.privacy.audit import read_audit
    from fedslide.client.privacy.standing import epsilon_spent

    site = SiteFolder(folder)
    entries, links, fault = read_audit(site.store, head)
    if json:
        print(
            dumps(
                {
                    "entries": [dict(entry) for entry in entries],
                    "head": links[-1] if links else None,
                    "fault": fault,
                    "epsilon_spent": epsilon_spent(site.store, site.key),
                },
                indent=1,
            )
        )
    else:
        rows = [
            (
                number,
                time.strftime("%Y-%m-%d %H:%M:%SZ", time.gmtime(entry.time)),
                entry.kind,
                entry.size,
                entry.patients,
                "" if entry.epsilon_spent is None else f"{entry.epsilon_spent:.2f}",
            )
            for number, entry in enumerate(entries, 1)
        ]
        print_table(("Entry", "When", "Kind", "Bytes", "Patients", "ε spent"), rows, 3)
        _print_spending(site)
        if links and not fault:
            print(f"The record is whole. Keep its head somewhere else, to check against later: {links[-1]}")
    if fault:
        print(f"The record has been tampered with: {fault}.", file=sys.stderr)
        raise typer.Exit(1)


@app.command()
def run(folder: Folder, device: Device = "auto") -> None:
    """Extract, train and receive releases until stopped."""
    from fedslide.client.daemon.run import run
    from fedslide.common.daemon.supervisor import start_logging

    start_logging()
    run(folder, device)


@app.command()
def status(folder: Folder, json: Json = False) -> None:
    """Show this site's batches, what is waiting and why, and its newest release."""
    from fedslide.client.daemon.folder import SiteFolder
    from fedslide.client.daemon.status import read_status

    found = read_status(site := SiteFolder(folder))
    if json:
        print(found.model_dump_json(indent=1))
        return
    state = (
        "not running" if not found.running else f"{'' if found.connected else 'not '}connected to {found.coordinator}"
    )
    print(f"Site {found.name}: {state}. Newest release: {found.release or 'none'}.")
    if found.stage:
        print(f"Stage {found.stage}, round {found.round}.")
    _print_spending(site)
    if found.uncovered.patients:
        numbers = ", ".join(map(str, found.uncovered.batches))
        print(f"The promise does not cover {found.uncovered.patients} patients, of the batches {numbers}.")
    if found.uncovered_releases:
        print(f"The promise does not cover the releases {', '.join(map(str, found.uncovered_releases))}.")
    if found.home_patients is not None:
        home = f"the release and {found.home_patients} of its own patients" if found.home_patients else "the release"
        print(f"The home model is {home}{'' if found.home_patients else ', since this site has too few patients'}.")
    print_section(("Peer", "Key", "Pinned"), [(p.name or "not seen", p.key, "yes" * p.pinned) for p in found.peers])
    batches = [
        (b.number, b.task, ", ".join(f"{n} {label}" for label, n in b.patients.items()), b.state) for b in found.batches
    ]
    print_section(("Batch", "Task", "Training patients", "State"), batches)
    print_section(("Waiting", "Class", "Slides", "Why"), [(w.task, w.label, w.slides, w.reason) for w in found.waiting])
    print_section(("From the coordinator",), [(notice,) for notice in found.notices])
    print_section(("Problems",), [(problem,) for problem in found.problems])


@app.command()
def backup(folder: Folder, out: Annotated[Path, typer.Option(metavar="DIR2", help="A new folder.")]) -> None:
    """Copy the folder, whether or not the daemon runs. To restore, run the site on the copy."""
    from fedslide.client.daemon.folder import SiteFolder, back_up

    back_up(SiteFolder(folder), out)
    print(f"Copied to {out}. It holds the site's key and its patients' data: protect it like the original.")


@app.command()
def doctor(folder: Folder) -> None:
    """Check the connection, the encoder and the disk, and say what to put right."""
    from fedslide.client.daemon.doctor import diagnose

    findings = diagnose(folder)
    print_table(("Check", "State", ""), findings)
    if any(finding.state == "FAILED" for finding in findings):
        raise typer.Exit(1)


def _print_spending(site: "SiteFolder") -> None:
    from fedslide.client.privacy.standing import epsilon_spent

    if budget := site.registry.profile.epsilon:
        spent = epsilon_spent(site.store, site.key)
        print(f"Privacy: the most that any patient has spent is ε = {spent:.2f} of {budget:g}.")
    else:
        print("Privacy: this site has chosen no noise, and makes no promise.")
