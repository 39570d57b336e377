"""`site add`: checking a cohort at once, and handing it to the daemon."""

import hashlib
import shutil
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from fedslide.client.cohorts.cohort import Cohort, check_bags
from fedslide.client.cohorts.labels import resolve_labels
from fedslide.client.cohorts.slide import Slide, patients_of
from fedslide.client.daemon.contact import ContactError, greet
from fedslide.client.daemon.extractor import Intake
from fedslide.client.daemon.folder import BAGS, SiteFolder
from fedslide.client.listing import is_bag
from fedslide.client.slides.scan import Scan
from fedslide.common.errors import InputError, refuse, suggest
from fedslide.common.files import make_folder, written_aside
from fedslide.common.progress import tracked
from fedslide.common.state_folder import PRIVATE
from fedslide.common.tasks.task import Subtype, Task, built_in_tasks, find_task, plain


class Added(NamedTuple):
    task: str
    slides: int
    patients: int
    to_extract: bool
    already_there: int
    repeat_patients: int
    """New slides of patients who are in a batch already. They are set aside."""


def add_cohort(
    site: SiteFolder,
    task_name: str,
    data: Path,
    features_from: str | None = None,
    one_slide_per_patient: bool = False,
    new_classes: Sequence[str] = (),
) -> Added:
    cohort = Cohort(data)
    if not cohort.has("patient_id") and not one_slide_per_patient:
        raise InputError(
            f"{cohort.table.path} has no patient_id column, and the site's policy counts patients. "
            "Add the column or, if no patient has two slides, give --one-slide-per-patient."
        )
    with suppress(ContactError):  # The tasks as last heard will do.
        greet(site, timeout=3)
    task = find_task(site.ledger.catalogue().tasks, task_name) or find_task(built_in_tasks().values(), task_name)
    name = task.name if task else Task.from_user({"name": task_name, "classes": {"any": {}}}, "TASK").name
    slides = cohort.with_files(_of_task(cohort, name, task, new_classes))

    batched = site.ledger.batched()
    known, sent = {(slide.slide_id, slide.patient): slide for slide in batched}, patients_of(batched)
    fresh = [slide for slide in slides if (slide.slide_id, slide.patient) not in known]
    refuse(
        [
            f"{slide.place}: this slide is in a batch as {old.class_name}, which cannot change. Remove the row."
            for slide in slides
            if task and (old := known.get((slide.slide_id, slide.patient))) and old.class_name != slide.class_name
        ]
    )
    to_extract = bool(fresh) and not is_bag(fresh[0].path)
    if to_extract:
        _check_slides(site, fresh)
        site.store.append(Intake(task=name, slides=tuple(fresh)))
    elif fresh:
        spec = check_bags(fresh, features_from)
        if spec.encoder is None:
            raise InputError(
                f"The bags in {data} do not say what made them. This federation's come from "
                f"{site.expected.encoder}. If these do too, declare it with --features-from."
            )
        if fault := spec.mismatch(site.expected):
            raise InputError(f"The bags in {data} have {fault} in this federation. Add the slides, or bags that match.")
        site.ledger.add(name, [_kept(site, slide) for slide in tracked(fresh, "Copying bags")], spec)
    repeats = sum(slide.patient in sent for slide in fresh)
    return Added(name, len(fresh), len(patients_of(fresh)), to_extract, len(slides) - len(fresh), repeats)


def _of_task(cohort: Cohort, name: str, task: Task | None, new_classes: Sequence[str]) -> list[Slide]:
    """The table's slides of this task. Their labels are checked if the task is known."""
    listed = cohort.slides()
    slides = [
        s.replace(task=name)
        for s in listed
        if not s.task or (task.is_called(s.task) if task else plain(s.task) == plain(name))
    ]
    if not slides:
        raise InputError(
            f"{cohort.table.path} has no rows of the task {name!r}. {suggest(name, {s.task for s in listed})}"
        )
    if task is None:
        return slides
    try:
        return resolve_labels(slides, [task.replace(classes=dict.fromkeys(new_classes, Subtype()) | task.classes)])
    except InputError as error:
        raise InputError(f"{error}\nFor a class that the coordinator has yet to add, give --new-class LABEL.") from None


def _check_slides(site: SiteFolder, slides: Sequence[Slide]) -> None:
    site.recipe()
    problems = []
    for slide in tracked(slides, "Checking slides"):
        try:
            Scan(Path(slide.path), slide.mpp).close()
        except InputError as error:
            problems.append(f"{slide.place}: {error}")
    refuse(problems)


def _kept(site: SiteFolder, slide: Slide) -> Slide:
    """Copy the bag into the site's folder, which must outlive the cohort's: validation bags are read at every stage."""
    source = Path(slide.path)
    with source.open("rb") as file:
        name = hashlib.file_digest(file, "sha256").hexdigest()[:32] + source.suffix.lower()
    kept = make_folder(site.path / BAGS, mode=0o700) / name
    if not kept.exists():
        with written_aside(kept) as aside:
            aside.touch(mode=PRIVATE)
            shutil.copyfile(source, aside)
    return slide.replace(path=str(kept.relative_to(site.path)))
