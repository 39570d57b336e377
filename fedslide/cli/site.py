"""The hospital engineer's commands."""

import sys
import time
from json import dumps
from pathlib import Path
from typing import Annotated

import typer

from fedslide.cli.options import AllowedEncoder, Cohort, Device, FeaturesFrom, Json, given
from fedslide.cli.output import print_section, print_table

app = typer.Typer(help="Take part in a federation.", no_args_is_help=True, rich_markup_mode=None)
Folder = Annotated[Path, typer.Argument(metavar="DIR", help="The site's folder.")]

PerDirection = Annotated[
    int | None, typer.Option(metavar="N", help="Patients for each direction of scatter that leaves. At first 14.")
]
MeanNoise = Annotated[
    float | None, typer.Option(metavar="X", help="Noise on class means, in standard errors. At first 0.")
]
SketchScatter = Annotated[bool | None, typer.Option(help="Send the sketches' scatter too. At first on.")]


@app.command()
def init(
    folder: Folder,
    invitation: Annotated[Path, typer.Option(metavar="FILE", help="The coordinator's invitation.toml.")],
    name: Annotated[str, typer.Option("--name", metavar="NAME", help="What the federation will call this site.")],
    min_patients: Annotated[int, typer.Option(metavar="N", help="The fewest patients in any sum that leaves.")] = 5,
    patients_per_direction: PerDirection = None,
    sketch_scatter: SketchScatter = None,
    mean_noise: MeanNoise = None,
    encoder: AllowedEncoder = None,
) -> None:
    """Make a site's folder, its key and its request to join."""
    from fedslide.client.daemon.folder import REQUEST, create
    from fedslide.common.exchange.joining import fingerprint

    policy = given(
        min_patients=min_patients,
        patients_per_direction=patients_per_direction,
        sketch_scatter=sketch_scatter,
        mean_noise=mean_noise,
    )
    request = create(folder, invitation, name, policy, encoder)
    print(f"The invitation's fingerprint is {request.federation}.")
    print(
        f"Send {folder / REQUEST} to the consortium lead. This site's fingerprint is {fingerprint(request.public_key)}."
    )


@app.command()
def policy(
    folder: Folder,
    patients_per_direction: PerDirection = None,
    sketch_scatter: SketchScatter = None,
    mean_noise: MeanNoise = None,
) -> None:
    """Show how much this site gives away, or change it for the batches to come."""
    from fedslide.client.daemon.folder import SiteFolder

    changes = given(patients_per_direction=patients_per_direction, sketch_scatter=sketch_scatter, mean_noise=mean_noise)
    print(f"The policy: {SiteFolder(folder).change_policy(changes)}.")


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
        print_section(("Would wait", "Class", "Slides", "Why"), added.preview.withheld)
        return
    then = " The daemon will extract them." if added.to_extract else ""
    print(f"Added {added.slides} slides of {added.patients} patients to {added.task}.{then}")
    if added.already_there:
        print(f"{added.already_there} other slides are in a batch already.")
    if added.repeat_patients:
        print(f"{added.repeat_patients} of them will be set aside, because their patients are in a batch already.")
    print_section(
        ("Waiting", "Class", "Slides", "Why"), [entry for entry in site.registry.withheld() if entry.task == added.task]
    )


@app.command()
def drop(folder: Folder, task: str) -> None:
    """Forget a task's slides that are in no batch yet."""
    from fedslide.client.daemon.folder import SiteFolder
    from fedslide.client.daemon.intake import drop_task

    print(f"Dropped {drop_task(SiteFolder(folder), task)} slides.")


@app.command()
def withdraw(folder: Folder, batch: Annotated[int, typer.Argument(help="Its number, as `status` shows it.")]) -> None:
    """Take a batch back. The coordinator deletes its statistics, and makes a release without it."""
    from fedslide.client.daemon.folder import SiteFolder

    taken = SiteFolder(folder).registry.take_back(batch)
    print(f"Took back batch {batch} of {taken.task}. The running daemon tells the coordinator.")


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

    entries, links, fault = read_audit(SiteFolder(folder).store, head)
    if json:
        print(
            dumps(
                {"entries": [dict(entry) for entry in entries], "head": links[-1] if links else None, "fault": fault},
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
            )
            for number, entry in enumerate(entries, 1)
        ]
        print_table(("Entry", "When", "Kind", "Bytes", "Patients"), rows, 3)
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

    found = read_status(SiteFolder(folder))
    if json:
        print(found.model_dump_json(indent=1))
        return
    state = (
        "not running" if not found.running else f"{'' if found.connected else 'not '}connected to {found.coordinator}"
    )
    print(f"Site {found.name}: {state}. Newest release: {found.release or 'none'}.")
    if found.stage:
        print(f"Stage {found.stage}, round {found.round}.")
    batches = [
        (b.number, b.task, ", ".join(f"{n} {label}" for label, n in b.patients.items()), b.state) for b in found.batches
    ]
    print_section(("Batch", "Task", "Training patients", "State"), batches)
    print_section(("Waiting", "Class", "Slides", "Why"), [(w.task, w.label, w.slides, w.reason) for w in found.waiting])
    print_section(("From the coordinator",), [(notice,) for notice in found.notices])
    print_section(("Problems",), [(problem,) for problem in found.problems])


@app.command()
def doctor(folder: Folder) -> None:
    """Check the connection, the encoder and the disk, and say what to put right."""
    from fedslide.client.daemon.doctor import diagnose

    findings = diagnose(folder)
    print_table(("Check", "State", ""), findings)
    if any(finding.state == "FAILED" for finding in findings):
        raise typer.Exit(1)
