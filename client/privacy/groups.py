"""Which validation patients are scored together."""

from collections.abc import Sequence

from fedslide.client.batches.records import Batch, Group, Profile
from fedslide.client.cohorts.slide import Slide, grouped, patients_of
from fedslide.common.storage.store import Store


def validation_groups(store: Store, batches: Sequence[int]) -> list[Group]:
    """The groups of these batches' patients, after forming any new ones.

    Groups never change and never overlap, so no two scores differ by fewer than `min_patients` patients.
    Each task gets a group of its own if it can, and the rest are put together.
    """
    with store.transaction():
        groups, min_patients = store.all(Group), store.require(Profile).min_patients
        found = (store.get(Batch, number) for number in batches)  # A restored folder may have lost some.
        held = {slide: batch.number for batch in found if batch for slide in batch.validation}

        def form(slides: Sequence[Slide]) -> bool:
            if len(patients_of(slides)) < min_patients:
                return False
            task = slides[0].task if len({slide.task for slide in slides}) == 1 else None
            store.append(Group(task=task, batches=frozenset(held[slide] for slide in slides), slides=tuple(slides)))
            return True

        # A group ends when one of its batches is taken back. It forms again only if all its patients return.
        standing = [patients_of(group.slides) for group in groups if all(store.has(Batch, n) for n in group.batches)]
        for patients in (patients_of(group.slides) for group in groups):
            if patients not in standing and patients <= patients_of(held):
                form([slide for slide in held if slide.patient in patients])
                standing.append(patients)
        placed = patients_of(slide for group in groups for slide in group.slides)
        free = grouped((slide for slide in held if slide.patient not in placed), "task")
        form([slide for of_task in free.values() if not form(of_task) for slide in of_task])
        # A stage that was called off may have left a group of batches that no model holds.
        return [group for group in store.all(Group) if group.batches <= set(batches)]
