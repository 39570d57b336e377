"""A site's record of its slides: which wait, which are in a batch, and which are scored together."""

import time
from collections.abc import Sequence
from typing import NamedTuple

from pydantic import Field

from fedslide.client.cohorts.slide import Slide, grouped, patients_of
from fedslide.common.batches import Offer
from fedslide.common.feature_spec import FeatureSpec
from fedslide.common.joining import Catalogue
from fedslide.common.records import Record
from fedslide.common.seeds import derive_seed
from fedslide.common.store import Store
from fedslide.common.tasks.task import Task, find_task, plain

VALIDATION_ONE_IN = 10


class Profile(Record):
    name: str
    seed: int = 0
    min_patients: int = Field(default=5, ge=1)


class Waiting(Record):
    """Slides that are in no batch yet, stored by their task as the operator spelled it."""

    task: str
    spec: FeatureSpec
    slides: tuple[Slide, ...]


class Batch(Record):
    """Fixed from the moment it is made, because its counts leave the site at once."""

    number: int
    task: str
    spec: FeatureSpec
    training: tuple[Slide, ...]
    validation: tuple[Slide, ...]

    def offer(self) -> Offer:
        patients = {label: len(patients_of(slides)) for label, slides in grouped(self.training, "label").items()}
        return Offer(number=self.number, task=self.task, patients=patients, spec=self.spec)


class Seal(Record):
    """From this release on, the batch's training bags are read only through the replay buffer."""

    batch: int
    release: int


class Group(Record):
    """Validation patients who are only ever scored together."""

    task: str | None
    batches: frozenset[int]
    slides: tuple[Slide, ...]


class SetAside(Record):
    """New slides of patients who are already in a batch. They are never used."""

    slides: tuple[Slide, ...]


class Progress(Record):
    """How far the site has come, for `status`."""

    heard: float = 0
    release: int = 0
    stage: int = 0
    round: int = 0
    batches: tuple[int, ...] = ()
    """This site's batches in that stage."""


class Withheld(NamedTuple):
    task: str
    label: str
    slides: int
    reason: str


class Ledger:
    def __init__(self, store: Store) -> None:
        self.store = store
        self.profile = store.require(Profile)

    def add(self, task: str, slides: Sequence[Slide], spec: FeatureSpec) -> None:
        """Let slides wait for a batch. A slide that is already waiting takes its new row."""
        with self.store.transaction():
            waiting = self.store.get(Waiting, task)
            earlier = waiting.slides if waiting else ()
            by_id = {(slide.slide_id, slide.patient): slide for slide in (*earlier, *slides)}
            spec = spec.replace(patches=spec.patches or (waiting.spec.patches if waiting else 0))
            self.store.put(Waiting(task=task, spec=spec, slides=tuple(by_id[name] for name in sorted(by_id))), task)

    def hear(self, catalogue: Catalogue) -> None:
        if self.store.get(Catalogue) != catalogue:
            self.store.put(catalogue)

    def form_batches(self, catalogue: Catalogue) -> None:
        """Move into batches all the waiting slides that the policy lets go."""
        with self.store.transaction():
            self.hear(catalogue)
            for waiting in self.store.all(Waiting):
                task = find_task(catalogue.tasks, waiting.task)
                if task and not self._misfit(waiting):
                    self._form_batch(waiting, task)

    def _misfit(self, waiting: Waiting) -> str | None:
        expected = self.catalogue().spec
        return waiting.spec.mismatch(expected) if expected else None

    def _form_batch(self, waiting: Waiting, task: Task) -> None:
        labels = task.labels_by_spelling()
        known = [
            s.replace(task=task.name, label=labels[plain(s.label)]) for s in waiting.slides if plain(s.label) in labels
        ]
        if not self._ready(known):
            return
        taken = patients_of(self.batched())
        repeated = tuple(slide for slide in known if slide.patient in taken)
        if repeated:
            self.store.append(SetAside(slides=repeated))
        ready = self._ready([slide for slide in known if slide.patient not in taken])
        if ready:
            batch = Batch(
                number=self.store.last(Batch) + 1,
                task=task.name,
                spec=waiting.spec,
                training=tuple(slide for slide in ready if not self.is_validation(slide)),
                validation=tuple(slide for slide in ready if self.is_validation(slide)),
            )
            self.store.put(batch, batch.number)
        gone = {(slide.slide_id, slide.patient) for slide in (*ready, *repeated)}
        if left := tuple(slide for slide in waiting.slides if (slide.slide_id, slide.patient) not in gone):
            self.store.put(waiting.replace(slides=left), waiting.task)
        else:
            self.store.delete(Waiting, waiting.task)

    def _ready(self, slides: Sequence[Slide]) -> list[Slide]:
        """The slides of the classes that have enough training patients."""
        classes = grouped(slides, "label").values()
        return [
            slide for group in classes if self._training_patients(group) >= self.profile.min_patients for slide in group
        ]

    def _training_patients(self, slides: Sequence[Slide]) -> int:
        return len(patients_of(slide for slide in slides if not self.is_validation(slide)))

    def is_validation(self, slide: Slide) -> bool:
        return derive_seed(self.profile.seed, "validation", slide.patient) % VALIDATION_ONE_IN == 0

    def catalogue(self) -> Catalogue:
        """The coordinator's, as last heard."""
        return self.store.get(Catalogue) or Catalogue()

    def spec(self) -> FeatureSpec | None:
        """The federation's feature spec or, before it has one, that of this site's own slides."""
        own = self.store.get(Batch, 1) or next(iter(self.store.all(Waiting)), None)
        return self.catalogue().spec or (own.spec if own else None)

    def progress(self) -> Progress:
        return self.store.get(Progress) or Progress()

    def note(self, **changes: object) -> None:
        self.store.put(self.progress().replace(heard=time.time(), **changes))

    def batched(self) -> list[Slide]:
        return [slide for batch in self.store.all(Batch) for slide in (*batch.training, *batch.validation)]

    def unknown_tasks(self) -> tuple[str, ...]:
        tasks = self.catalogue().tasks
        return tuple(waiting.task for waiting in self.store.all(Waiting) if not find_task(tasks, waiting.task))

    def open_batches(self) -> list[Batch]:
        numbers = range(1, self.store.last(Batch) + 1)
        return [self.open_batch(number) for number in numbers if not self.store.has(Seal, number)]

    def open_batch(self, number: int) -> Batch:
        if self.store.has(Seal, number):
            raise PermissionError(f"batch {number} is sealed")
        return self.store.require(Batch, number)

    def validation_groups(self, batches: Sequence[int]) -> list[Group]:
        """The groups of these batches' patients, after forming any new ones.

        Groups never change and never overlap, so no two scores differ by fewer than `min_patients` patients.
        Each task gets a group of its own if it can, and the rest are put together.
        """
        with self.store.transaction():
            placed = patients_of(slide for group in self.store.all(Group) for slide in group.slides)
            free = {
                slide: number
                for number in batches
                for slide in self.store.require(Batch, number).validation
                if slide.patient not in placed
            }

            def form(slides: Sequence[Slide]) -> bool:
                if len(patients_of(slides)) < self.profile.min_patients:
                    return False
                task = slides[0].task if len({slide.task for slide in slides}) == 1 else None
                self.store.append(Group(task=task, batches=frozenset(free[s] for s in slides), slides=tuple(slides)))
                return True

            form([slide for of_task in grouped(free, "task").values() if not form(of_task) for slide in of_task])
            # A stage that started over may have left a group of batches that no model holds yet.
            return [group for group in self.store.all(Group) if group.batches <= set(batches)]

    def withheld(self) -> list[Withheld]:
        """What is in no batch, and why. This is for the site's own operator."""
        found = []
        for waiting in self.store.all(Waiting):
            task = find_task(self.catalogue().tasks, waiting.task)
            labels = task.labels_by_spelling() if task else {}
            named = (slide.replace(label=labels.get(plain(slide.label), slide.label)) for slide in waiting.slides)
            for label, slides in grouped(named, "label").items():
                found.append(
                    Withheld(waiting.task, label, len(slides), self._why_waiting(waiting, task, label, slides))
                )
        repeated = (slide for record in self.store.all(SetAside) for slide in record.slides)
        for task_name, of_task in grouped(repeated, "task").items():
            for label, slides in grouped(of_task, "label").items():
                found.append(
                    Withheld(task_name, label, len(slides), "set aside: their patients are already in a batch")
                )
        return found

    def _why_waiting(self, waiting: Waiting, task: Task | None, label: str, slides: Sequence[Slide]) -> str:
        if (patients := self._training_patients(slides)) < self.profile.min_patients:
            return f"{patients} training patients, and {self.profile.min_patients} are needed"
        if not self.store.has(Catalogue):
            return "the coordinator has not been heard from yet"
        if task is None:
            return "the coordinator has not added this task"
        if label not in task.classes:
            return "the coordinator's task has no such class"
        if fault := self._misfit(waiting):
            return f"the features have {fault}"
        return "ready for the coordinator's next call"
