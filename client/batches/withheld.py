"""Why slides are in no batch."""

from collections.abc import Sequence
from typing import NamedTuple

from fedslide.client.batches.records import Lost, Pool
from fedslide.client.batches.registry import BatchRegistry
from fedslide.client.cohorts.labels import usual_spellings
from fedslide.client.cohorts.slide import Slide, grouped
from fedslide.common.exchange.joining import Catalogue
from fedslide.common.tasks.task import Task, find_task, plain


class Withheld(NamedTuple):
    task: str
    label: str
    slides: int
    reason: str


def withheld(registry: BatchRegistry) -> list[Withheld]:
    """What is in no batch, and why. This is for the site's own operator."""
    found = []
    for pool in registry.merged_pools():
        task = find_task(registry.catalogue().tasks, pool.task)
        labels = task.labels_by_spelling() if task else usual_spellings(slide.label for slide in pool.slides)
        named = [slide.replace(label=labels.get(plain(slide.label), slide.label)) for slide in pool.slides]
        ready = {slide.label for slide in registry.ready(named)}
        for label, slides in grouped(named, "label").items():
            found.append(
                Withheld(
                    pool.task, label, len(slides), _why_waiting(registry, pool, task, label, slides, label in ready)
                )
            )
    for task_name, of_task in grouped(registry.set_aside(), "task").items():
        for label, slides in grouped(of_task, "label").items():
            found.append(
                Withheld(task_name, label, len(slides), "they serve at home only: their patients are in a batch")
            )
    return found


def _why_waiting(
    registry: BatchRegistry, pool: Pool, task: Task | None, label: str, slides: Sequence[Slide], ready: bool
) -> str:
    if not ready and (patients := len(registry.training_patients(slides))) < registry.profile.min_patients:
        return f"{patients} training patients, and {registry.profile.min_patients} are needed"
    if not ready:
        return f"they differ from what was taken back by fewer than {registry.profile.min_patients} patients"
    for lost in registry.store.all(Lost):
        if not lost.held_back.isdisjoint(slide.path for slide in slides):
            return f"they were in batch {lost.batch.number}, and wait for the rest of it, under the same labels"
    if not registry.store.has(Catalogue):
        return "the coordinator has not been heard from yet"
    if task is None:
        return "the coordinator has not added this task"
    if label not in task.classes:
        return "the coordinator's task has no such class"
    if fault := registry.misfit(pool.spec):
        return f"the features have {fault}"
    return "ready for the coordinator's next call"
