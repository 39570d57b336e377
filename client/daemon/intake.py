"""`site add`: checking a cohort at once, and handing it to the daemon."""

import re
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from fedslide.client.cohorts.cohort import Cohort
from fedslide.client.cohorts.labels import resolve_labels
from fedslide.client.cohorts.listing import id_of, is_bag
from fedslide.client.cohorts.slide import Slide, patient_key, patients_of
from fedslide.client.daemon.bags import checked_and_named, copy_bags
from fedslide.client.daemon.contact import ContactError, greet
from fedslide.client.daemon.extractor import Intake, pending
from fedslide.client.daemon.folder import SiteFolder
from fedslide.client.daemon.preview import Preview, preview_of
from fedslide.client.slides.scan import Scan
from fedslide.common.encoders.feature_spec import FeatureSpec
from fedslide.common.output.progress import tracked
from fedslide.common.runtime.errors import InputError, refuse, suggest
from fedslide.common.tasks.task import Subtype, Task, built_in_tasks, find_task, load_task, plain


class Added(NamedTuple):
    task: str
    slides: int
    patients: int
    to_extract: bool
    already_there: int
    repeat_patients: int
    """New slides of patients who are in a batch already."""
    preview: Preview | None


def add_cohort(
    site: SiteFolder,
    task_name: str,
    data: Path,
    features_from: str | None = None,
    one_slide_per_patient: bool = False,
    new_classes: Sequence[str] = (),
    preview: bool = False,
) -> Added:
    """With `preview` nothing is stored, and the answer says what would be sent."""
    cohort = Cohort(data)
    if not cohort.has("patient_id") and not one_slide_per_patient:
        raise InputError(
            f"{cohort.table.path} has no patient_id column, and privacy is promised to patients, not slides. "
            "Add the column or, if no patient has two slides, give --one-slide-per-patient."
        )
    with suppress(ContactError):  # The tasks as last heard will do.
        greet(site, timeout=3)
    task_name = load_task(task_name).name if task_name.lower().endswith(".toml") else task_name.strip()
    slides = cohort.with_files(
        _of_task(cohort, task_name, find_task(site.registry.catalogue().tasks, task_name), new_classes)
    )
    name = slides[0].task
    # A patient keeps the spelling that this site first had, whatever a spreadsheet has since done to it.
    waiting = (slide for pool in site.registry.pools() for slide in pool.slides)
    spelled = {patient_key(p): p for p in sorted({*site.registry.patients_used(), *patients_of(waiting)})}
    slides = [slide.replace(patient=spelled.get(patient_key(slide.patient), slide.patient)) for slide in slides]

    batched = site.registry.batched()
    known, sent = {(id_of(slide.slide_id), slide.patient): slide for slide in batched}, patients_of(batched)
    fresh = [slide for slide in slides if (slide.slide_id, slide.patient) not in known]
    refuse(
        [
            f"{slide.place}: this slide is in a batch as {old.class_name}, which cannot change. Remove the row, "
            "or take that batch back with `fedslide site withdraw`."
            for slide in slides
            if (old := known.get((slide.slide_id, slide.patient))) and old.class_name != slide.class_name
        ]
    )
    spec = None
    to_extract = bool(fresh) and not is_bag(fresh[0].path)
    if to_extract:
        _check_slides(site, fresh)
        if not preview:
            site.store.append(Intake(task=name, slides=tuple(fresh)))
    elif fresh:
        spec, named = checked_and_named(site.path, fresh, features_from)
        if spec.encoder is None:
            raise InputError(
                f"The bags in {data} carry no feature spec. This federation's come from "
                f"{site.expected.encoder}. If these do too, declare it with --features-from."
            )
        if fault := spec.mismatch(site.expected):
            raise InputError(f"The bags in {data} have {fault} in this federation. Add the slides, or bags that match.")
        _check_alike(site, spec, data)
        if not preview:
            copy_bags(site.path, fresh, named)
            site.registry.add(name, named, spec)
        fresh = named
    paths = {slide.path for slide in batched}
    repeats = sum(slide.patient in sent or slide.path in paths for slide in fresh)
    return Added(
        name,
        len(fresh),
        len(patients_of(fresh)),
        to_extract,
        len(slides) - len(fresh),
        repeats,
        preview_of(site, name, fresh, spec) if preview else None,
    )


def _of_task(cohort: Cohort, name: str, heard: Task | None, new_classes: Sequence[str]) -> list[Slide]:
    """The table's slides of this task. Until the coordinator's task has been `heard`, they keep their spellings."""
    if heard is None and not re.fullmatch(r"[^/\\]{1,100}", name):
        raise InputError(f"{name!r} is not a task's name. Give the name that the coordinator uses, such as nsclc.")
    like = heard or find_task(built_in_tasks().values(), name)
    listed = cohort.slides(tasks=[like] if like else (), one_slide_each=True)
    slides = [
        s.replace(task=name)
        for s in listed
        if not s.task or (like.is_called(s.task) if like else plain(s.task) == plain(name))
    ]
    if not slides:
        raise InputError(
            f"{cohort.table.path} has no rows of the task {name!r}. {suggest(name, {s.task for s in listed})}"
        )
    # A built-in task's other spellings, such as "lung", may well name a task of the coordinator's own.
    if like is None or (heard is None and like.name != plain(name)):
        return slides
    try:
        resolved = resolve_labels(slides, [like.replace(classes=dict.fromkeys(new_classes, Subtype()) | like.classes)])
    except InputError as error:
        raise InputError(f"{error}\nFor a class that the coordinator has yet to add, give --new-class LABEL.") from None
    return resolved if heard else slides


def _check_alike(site: SiteFolder, spec: FeatureSpec, data: Path) -> None:
    """The site's earlier slides may state more than the coordinator has heard of."""
    for other in {pool.spec for pool in site.registry.pools()} | {batch.spec for batch in site.registry.open_batches()}:
        if not other.mismatch(site.expected) and (fault := spec.mismatch(other)):
            raise InputError(f"The bags in {data} have {fault}, as in this site's others. Extract all in the same way.")


def _check_slides(site: SiteFolder, slides: Sequence[Slide]) -> None:
    tiling, problems = site.recipe().tiling, []
    for slide in tracked(slides, "Checking slides"):
        try:
            with Scan(Path(slide.path), slide.mpp) as scan:
                scan.check_serves(tiling)
        except InputError as error:
            problems.append(f"{slide.place}: {error}")
    refuse(problems)


def drop_task(site: SiteFolder, task: str) -> int:
    """Forget a task's slides that are in no batch yet, and count them."""
    with site.store.transaction():
        dropped = site.registry.drop(task)
        for number, intake in pending(site).items():
            if plain(intake.task) == plain(task):
                site.store.put(intake.replace(done=True), number)
                dropped += len(intake.slides)
    if not dropped:
        raise InputError(f"No slides of {task!r} are waiting. `fedslide site status` lists those that are.")
    return dropped
