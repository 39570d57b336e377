"""A site's record of its slides: which wait, which are in a batch, and which were taken back."""

import secrets
import time
from collections.abc import Collection, Iterable, Sequence

from fedslide.client.batches.records import (
    Batch,
    LabelsRead,
    Lost,
    Notices,
    Pool,
    PrivateRelease,
    Profile,
    Progress,
    Seal,
    SetAside,
    TakenBack,
    Waiting,
)
from fedslide.client.batches.resending import Resending
from fedslide.client.cohorts.slide import Slide, grouped, patients_of
from fedslide.common.encoders.feature_spec import OPTIONAL, FeatureSpec
from fedslide.common.exchange.joining import Catalogue
from fedslide.common.questions.table import SUBTYPE
from fedslide.common.runtime.errors import InputError
from fedslide.common.storage.store import Store
from fedslide.common.tasks.task import Task, find_task, plain


def _read(task: Task, slides: Iterable[Slide]) -> list[Slide]:
    """Those whose labels the task knows, under its own names."""
    question = SUBTYPE.of(task)
    return [slide.replace(task=task.name, label=label) for slide in slides if (label := question.read(slide.label))]


class BatchRegistry:
    def __init__(self, store: Store) -> None:
        self.store = store
        self.profile = store.require(Profile)

    def pools(self) -> tuple[Pool, ...]:
        return (self.store.get(Waiting) or Waiting()).pools

    def _keep_waiting(self, pools: Iterable[Pool]) -> None:
        if (left := tuple(pool for pool in pools if pool.slides)) != self.pools():
            self.store.put(Waiting(pools=left))

    def add(self, task: str, slides: Sequence[Slide], spec: FeatureSpec, is_news: bool = True) -> None:
        """Let slides wait for a batch. A waiting slide, known by its ids or by its bag, takes its new row."""
        names, paths = {(slide.slide_id, slide.patient) for slide in slides}, {slide.path for slide in slides}
        with self.store.transaction():
            others = [
                pool.replace(
                    slides=tuple(
                        s for s in pool.slides if (s.slide_id, s.patient) not in names and s.path not in paths
                    ),
                    passed_over=pool.passed_over - paths,
                )
                for pool in self.pools()
            ]
            pool = Pool(task=task, spec=spec, slides=tuple(slides), passed_over=frozenset(() if is_news else paths))
            self._keep_waiting([*others, pool])

    def _undo(self, batch: Batch) -> None:
        """Its slides wait again. Whether another batch follows may not tell whether this one was empty."""
        self.add(batch.task, batch.slides, batch.spec, is_news=False)
        self.store.put(LabelsRead(task=batch.task, spec=batch.spec, labels=None), batch.task)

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
                if self.misfit(batch.spec):
                    self.store.delete(Batch, batch.number)
                    self._undo(batch)
            due = self._due()
            names = {pool.task for pool in due}
            self._keep_waiting([self._after_batching(pool, pool.task in names) for pool in self.merged_pools(due)])

    def _due(self) -> list[Pool]:
        """Under noise, an empty pool for each task that gets a batch whoever waits."""
        due = []
        for read in self.store.all(LabelsRead):
            task = find_task(self.catalogue().tasks, read.task)
            if task and task.labels_by_spelling() != read.labels and not self.misfit(read.spec):
                self.store.delete(LabelsRead, read.task)
                due.append(Pool(task=task.name, spec=read.spec, slides=()))
        return due if self.profile.epsilon is not None else []

    def merged_pools(self, more: Iterable[Pool] = ()) -> list[Pool]:
        """One pool for each task, however it was spelled, and each kind of features."""
        tasks = self.catalogue().tasks
        merged: dict[tuple[str, FeatureSpec], Pool] = {}
        for pool in (*self.pools(), *more):
            task = find_task(tasks, pool.task)
            key = task.name if task else plain(pool.task), pool.spec.replace(**dict.fromkeys(OPTIONAL))
            same = merged.get(key, pool.replace(slides=()))
            slides = sorted((*same.slides, *pool.slides), key=lambda slide: (slide.slide_id, slide.patient))
            merged[key] = Pool(
                task=task.name if task else same.task,
                spec=same.spec.completed_by(pool.spec),
                slides=tuple(slides),
                passed_over=same.passed_over | pool.passed_over,
            )
        return list(merged.values())

    def misfit(self, spec: FeatureSpec) -> str | None:
        expected = self.catalogue().spec
        return spec.mismatch(expected) if expected else None

    def _after_batching(self, pool: Pool, is_due: bool) -> Pool:
        task = find_task(self.catalogue().tasks, pool.task)
        if task is None or self.misfit(pool.spec):
            return pool
        held_back = {path for lost in self.store.all(Lost) for path in lost.held_back}
        known, private = _read(task, pool.slides), self.profile.epsilon is not None
        known = [slide for slide in known if slide.path not in held_back]
        news = {slide.path for slide in pool.slides} - held_back - pool.passed_over
        if not ((is_due or news) if private else self.ready(known)):
            return pool
        batched = self.batched()
        patients, paths = patients_of(batched), {slide.path for slide in batched}
        # A slide that comes back under another patient's id shows that its patient is known too.
        patients |= patients_of(slide for slide in known if slide.path in paths)
        # Under noise later slides share their patient's budget, so only a bag that is in a batch already stays out.
        if repeated := tuple(s for s in known if (s.path in paths if private else s.patient in patients)):
            self.store.append(SetAside(slides=repeated))
        ready = self.ready(sorted(set(known) - set(repeated), key=lambda slide: (slide.slide_id, slide.patient)))
        if (is_due or news - paths) if private else ready:
            batch = Batch(
                number=max(self.store.last(Batch), self.store.last(TakenBack), self.store.last(Lost)) + 1,
                identity=secrets.token_hex(8),
                task=task.name,
                spec=pool.spec,
                training=(),
                validation=(),
                policy=self.profile.policy,
                private=private,
            )
            self.store.put(self.filled(batch, ready), batch.number)
            self.store.put(LabelsRead(task=task.name, spec=pool.spec, labels=task.labels_by_spelling()), task.name)
        gone = {(slide.slide_id, slide.patient) for slide in (*ready, *repeated)}
        left = tuple(slide for slide in pool.slides if (slide.slide_id, slide.patient) not in gone)
        return pool.replace(slides=left, passed_over=frozenset({s.path for s in left} - held_back if private else ()))

    def ready(self, slides: Sequence[Slide]) -> list[Slide]:
        """The slides of the classes that the policy lets go."""
        if self.profile.epsilon is not None:
            return list(slides)
        classes = grouped(slides, "label")
        enough = {
            label: own
            for label in classes
            if len(own := self.training_patients(classes[label])) >= self.profile.min_patients
        }
        too_close = Resending(self.store, self.profile.min_patients).must_wait(enough)
        return [slide for label in enough if label not in too_close for slide in classes[label]]

    def training_patients(self, slides: Sequence[Slide]) -> set[str]:
        return patients_of(slide for slide in slides if not slide.is_validation(self.profile.seed))

    def catalogue(self) -> Catalogue:
        """The coordinator's, as last heard."""
        return self.store.get(Catalogue) or Catalogue()

    def progress(self) -> Progress:
        return self.store.get(Progress) or Progress()

    def note(self, **changes: object) -> None:
        self.store.put(self.progress().replace(heard=time.time(), **changes))

    def batched(self) -> list[Slide]:
        return [slide for batch in self.store.all(Batch) for slide in batch.slides]

    def waiting(self) -> list[Slide]:
        """Those that are in no batch, under the coordinator's names. Any that it could not take are left out."""
        tasks = self.catalogue().tasks
        return [
            slide
            for pool in self.merged_pools()
            if (task := find_task(tasks, pool.task)) and not self.misfit(pool.spec)
            for slide in _read(task, pool.slides)
        ]

    def stop_waiting(self, paths: Collection[str]) -> None:
        self._keep_waiting(p.replace(slides=tuple(s for s in p.slides if s.path not in paths)) for p in self.pools())

    def filled(self, batch: Batch, slides: Sequence[Slide]) -> Batch:
        seed = self.profile.seed
        return batch.replace(
            training=tuple(slide for slide in slides if not slide.is_validation(seed)),
            validation=tuple(slide for slide in slides if slide.is_validation(seed)),
        )

    def at_home(self) -> list[Slide]:
        """Every slide that the site holds under a label that the coordinator knows, each bag once."""
        found: dict[tuple[str, str], Slide] = {}
        for slide in (*self.batched(), *self.set_aside(), *self.waiting()):
            found.setdefault((slide.path, slide.task), slide)
        return list(found.values())

    def patients_used(self) -> set[str]:
        """Those whom a release or the home model may have learned from."""
        taken_back = (slide for record in self.store.all(TakenBack) for slide in record.batch.slides)
        return patients_of([*self.batched(), *self.at_home(), *taken_back])

    def set_aside(self) -> list[Slide]:
        return [slide for record in self.store.all(SetAside) for slide in record.slides]

    def unknown_tasks(self) -> tuple[str, ...]:
        tasks = self.catalogue().tasks
        pools = (pool for pool in self.merged_pools() if {slide.path for slide in pool.slides} - pool.passed_over)
        return tuple(dict.fromkeys(pool.task for pool in pools if not find_task(tasks, pool.task)))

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

    def batch(self, number: int) -> Batch:
        """Whether open, sealed or taken back."""
        return self.store.get(Batch, number) or self.store.require(TakenBack, number).batch

    def spec(self) -> FeatureSpec | None:
        newest = self.store.last(Batch) or self.store.last(TakenBack)
        return self.batch(newest).spec if newest else None

    def take_back(self, number: int) -> Batch:
        with self.store.transaction():
            lost = self.store.get(Lost, number)
            if not (batch := lost.batch if lost else self.store.get(Batch, number)):
                known = ", ".join(map(str, self.store.keys(Batch))) or "it has none"
                raise InputError(f"This site has no batch {number} to take back. Its batches: {known}.")
            self.store.delete(Batch, number)
            self.store.delete(Lost, number)
            self.store.put(TakenBack(batch=batch), number)
        return batch

    def start_over(self, numbers: Iterable[int]) -> None:
        """Take these batches back, and let their slides wait for new ones."""
        for number in numbers:
            with self.store.transaction():
                if self.store.has(Batch, number) or self.store.has(Lost, number):
                    self._undo(self.take_back(number))

    def uncovered_releases(self) -> tuple[int, ...]:
        held = self.store.keys("Model")  # By name, since the class would load PyTorch.
        return tuple(
            number for number in held if isinstance(number, int) and not self.store.has(PrivateRelease, number)
        )

    def taken_back(self) -> tuple[int, ...]:
        return tuple(number for number in self.store.keys(TakenBack) if isinstance(number, int))

    def hear_notices(self, texts: tuple[str, ...]) -> None:
        if (self.store.get(Notices) or Notices()).texts != texts:
            self.store.put(Notices(texts=texts))
