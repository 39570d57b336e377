"""A site's record of its slides: which wait, which are in a batch, and which are scored together."""

import time
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from fedslide.client.cohorts.slide import Slide, grouped, patients_of
from fedslide.client.state import Batch, Group, Pool, Profile, Progress, Seal, SetAside, Waiting, is_validation
from fedslide.common.feature_spec import FeatureSpec
from fedslide.common.joining import Catalogue
from fedslide.common.store import Store
from fedslide.common.tasks.task import Task, find_task, plain


class Withheld(NamedTuple):
    task: str
    label: str
    slides: int
    reason: str


class Ledger:
    def __init__(self, store: Store) -> None:
        self.store = store
        self.profile = store.require(Profile)

    def pools(self) -> tuple[Pool, ...]:
        return (self.store.get(Waiting) or Waiting()).pools

    def _keep_waiting(self, pools: Iterable[Pool]) -> None:
        if (left := tuple(pool for pool in pools if pool.slides)) != self.pools():
            self.store.put(Waiting(pools=left))

    def add(self, task: str, slides: Sequence[Slide], spec: FeatureSpec) -> None:
        """Let slides wait for a batch. A waiting slide, known by its ids or by its bag, takes its new row."""
        names, paths = {(slide.slide_id, slide.patient) for slide in slides}, {slide.path for slide in slides}
        with self.store.transaction():
            others = [
                pool.replace(
                    slides=tuple(s for s in pool.slides if (s.slide_id, s.patient) not in names and s.path not in paths)
                )
                for pool in self.pools()
            ]
            self._keep_waiting([*others, Pool(task=task, spec=spec, slides=tuple(slides))])

    def drop(self, task: str) -> int:
        """Forget a task's waiting slides, and count them."""
        known = find_task(self.catalogue().tasks, task)
        with self.store.transaction():
            pools = self.pools()
            gone = [pool for pool in pools if plain(pool.task) == plain(task) or (known and known.is_called(pool.task))]
            self._keep_waiting(pool for pool in pools if pool not in gone)
        return sum(len(pool.slides) for pool in gone)

    def hear(self, catalogue: Catalogue) -> None:
        if self.store.get(Catalogue) != catalogue:
            self.store.put(catalogue)

    def form_batches(self, catalogue: Catalogue) -> None:
        """Move into batches all the waiting slides that the policy lets go."""
        with self.store.transaction():
            self.hear(catalogue)
            self.profile = self.store.require(Profile)  # The operator may have changed the policy.
            # Another site may have fixed the feature spec first. No stage has then seen this one's batches.
            for batch in self.open_batches():
                if self._misfit(batch.spec):
                    self.store.delete(Batch, batch.number)
                    self.add(batch.task, (*batch.training, *batch.validation), batch.spec)
            self._keep_waiting([self._after_batching(pool) for pool in self._merged_pools()])

    def _merged_pools(self) -> list[Pool]:
        """One pool for each task, however it was spelled, and each kind of features."""
        tasks = self.catalogue().tasks
        merged: dict[tuple[str, FeatureSpec], Pool] = {}
        for pool in self.pools():
            task = find_task(tasks, pool.task)
            key = task.name if task else plain(pool.task), pool.spec.replace(patches=0)
            same = merged.get(key, pool.replace(slides=()))
            slides = sorted((*same.slides, *pool.slides), key=lambda slide: (slide.slide_id, slide.patient))
            spec = pool.spec if pool.spec.patches else same.spec
            merged[key] = Pool(task=task.name if task else same.task, spec=spec, slides=tuple(slides))
        return list(merged.values())

    def _misfit(self, spec: FeatureSpec) -> str | None:
        expected = self.catalogue().spec
        return spec.mismatch(expected) if expected else None

    def _after_batching(self, pool: Pool) -> Pool:
        task = find_task(self.catalogue().tasks, pool.task)
        if task is None or self._misfit(pool.spec):
            return pool
        labels = task.labels_by_spelling()
        known = [
            s.replace(task=task.name, label=labels[plain(s.label)]) for s in pool.slides if plain(s.label) in labels
        ]
        if not self._ready(known):
            return pool
        batched = self.batched()
        patients, paths = patients_of(batched), {slide.path for slide in batched}
        # A slide that comes back under another patient's id shows that its patient is known too.
        patients |= patients_of(slide for slide in known if slide.path in paths)
        if repeated := tuple(slide for slide in known if slide.patient in patients):
            self.store.append(SetAside(slides=repeated))
        if ready := self._ready([slide for slide in known if slide.patient not in patients]):
            batch = Batch(
                number=self.store.last(Batch) + 1,
                task=task.name,
                spec=pool.spec,
                training=tuple(slide for slide in ready if not self.is_validation(slide)),
                validation=tuple(slide for slide in ready if self.is_validation(slide)),
                policy=self.profile.policy,
            )
            self.store.put(batch, batch.number)
        gone = {(slide.slide_id, slide.patient) for slide in (*ready, *repeated)}
        return pool.replace(slides=tuple(slide for slide in pool.slides if (slide.slide_id, slide.patient) not in gone))

    def _ready(self, slides: Sequence[Slide]) -> list[Slide]:
        """The slides of the classes that have enough training patients."""
        classes = grouped(slides, "label").values()
        return [
            slide for group in classes if self._training_patients(group) >= self.profile.min_patients for slide in group
        ]

    def _training_patients(self, slides: Sequence[Slide]) -> int:
        return len(patients_of(slide for slide in slides if not self.is_validation(slide)))

    def is_validation(self, slide: Slide) -> bool:
        return is_validation(slide.patient, self.profile.seed) if slide.validation is None else slide.validation

    def catalogue(self) -> Catalogue:
        """The coordinator's, as last heard."""
        return self.store.get(Catalogue) or Catalogue()

    def progress(self) -> Progress:
        return self.store.get(Progress) or Progress()

    def note(self, **changes: object) -> None:
        self.store.put(self.progress().replace(heard=time.time(), **changes))

    def batched(self) -> list[Slide]:
        return [slide for batch in self.store.all(Batch) for slide in (*batch.training, *batch.validation)]

    def unknown_tasks(self) -> tuple[str, ...]:
        tasks = self.catalogue().tasks
        return tuple(dict.fromkeys(pool.task for pool in self._merged_pools() if not find_task(tasks, pool.task)))

    def open_batches(self) -> list[Batch]:
        numbers = range(1, self.store.last(Batch) + 1)
        return [
            self.open_batch(number)
            for number in numbers
            if self.store.has(Batch, number) and not self.store.has(Seal, number)
        ]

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
        for pool in self._merged_pools():
            task = find_task(self.catalogue().tasks, pool.task)
            labels = task.labels_by_spelling() if task else {}
            named = (slide.replace(label=labels.get(plain(slide.label), slide.label)) for slide in pool.slides)
            for label, slides in grouped(named, "label").items():
                found.append(Withheld(pool.task, label, len(slides), self._why_waiting(pool, task, label, slides)))
        repeated = (slide for record in self.store.all(SetAside) for slide in record.slides)
        for task_name, of_task in grouped(repeated, "task").items():
            for label, slides in grouped(of_task, "label").items():
                found.append(
                    Withheld(task_name, label, len(slides), "set aside: their patients are already in a batch")
                )
        return found

    def _why_waiting(self, pool: Pool, task: Task | None, label: str, slides: Sequence[Slide]) -> str:
        if (patients := self._training_patients(slides)) < self.profile.min_patients:
            return f"{patients} training patients, and {self.profile.min_patients} are needed"
        if not self.store.has(Catalogue):
            return "the coordinator has not been heard from yet"
        if task is None:
            return "the coordinator has not added this task"
        if label not in task.classes:
            return "the coordinator's task has no such class"
        if fault := self._misfit(pool.spec):
            return f"the features have {fault}"
        return "ready for the coordinator's next call"
