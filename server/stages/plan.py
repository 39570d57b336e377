"""What one stage is to learn, and what the coordinator already holds for it."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager

from fedslide.common.heads.protocol import Head
from fedslide.common.methods.protocol import Methods
from fedslide.common.model import Model
from fedslide.common.release.fusion import Fusion
from fedslide.common.storage.store import Store
from fedslide.common.tasks.task import ClassName, Task
from fedslide.server.exchange.messenger import CancelledError
from fedslide.server.history.lineage import ancestry
from fedslide.server.history.records import (
    Contribution,
    Federation,
    ReleaseNote,
    Stage,
    TaskScore,
    UsualDistance,
    open_stage,
)
from fedslide.server.history.tensors import Checkpoint


class StagePlan:
    def __init__(self, stage: Stage, store: Store, methods: Methods) -> None:
        self.stage, self.store = stage, store
        self.federation = store.require(Federation)
        self.settings, self.method = self.federation.settings, methods[self.federation.method]
        assert self.federation.spec is not None, "the first stage fixes the feature spec"
        self.spec = self.federation.spec
        self.tasks = {task.name: task for task in store.all(Task)}

        self.notes = notes = ancestry(store, stage.parent)
        self.lineage = tuple(note.number for note in notes)
        self.previous = store.get(Model, stage.parent)
        self.earlier = notes[0].batches if notes else ()
        self.taught = tuple(batch for batch in stage.batches if batch.site in stage.sites)
        """After a withdrawal the batches of a site that is away stay, through their statistics alone."""
        self.batches = tuple(sorted((*self.earlier, *stage.batches), key=lambda batch: batch.name))
        self._held = tuple(b for b in self.batches if stage.epsilons is None or b.name not in stage.dropped)
        patients: Counter[ClassName] = Counter()
        for batch in self.batches:
            patients.update({ClassName(batch.offer.task, label): n for label, n in batch.offer.patients.items()})
        self.old_classes = self.previous.classes if self.previous else ()
        begun = store.get(Checkpoint, stage.number)
        # A stage that has begun keeps the order of its rows.
        order = {name: row for row, name in enumerate(begun.classes or sorted(patients) if begun else ())}
        new = sorted(set(stage.classes or patients) - set(self.old_classes), key=lambda n: (order.get(n, 0), n.key))
        self.classes = (*self.old_classes, *new)
        self.patients = tuple(patients[name] for name in self.classes)
        """Of the batches that came with counts."""
        self.gated_against = stage.parent if self.federation.gated and not stage.relearns else 0
        """A withdrawal must be released, however much it costs."""

    def to_assess(self) -> list[Contribution]:
        """The new batches, and any whose site was away when a withdrawal undid the release that assessed it."""
        stored = ((b, self.store.get(UsualDistance, str(b.name))) for b in self.earlier if b.site in self.stage.sites)
        return [*self.taught, *(batch for batch, usual in stored if usual and usual.release not in self.lineage)]

    def model(self, heads: Sequence[Head], contributors: Iterable[str]) -> Model:
        return Model(
            method=self.federation.method,
            release=self.stage.number,
            synthetic=self.federation.synthetic,
            spec=self.spec,
            tasks=tuple(self.tasks[name] for name in dict.fromkeys(name.task for name in self.classes)),
            classes=self.classes,
            patients=self.patients,
            batches=tuple(batch.name for batch in self._held),
            contributors=tuple(sorted(contributors)),
            heads=tuple(heads),
            fusion=Fusion.usual(heads),
        )

    def publish(self, model: Model, scores: dict[str, TaskScore | None], warning: str = "") -> None:
        """Inside `saving`."""
        stage = self.stage
        note = ReleaseNote(
            number=stage.number,
            batches=self._held,
            scores=scores,
            base=stage.base,
            dropped=(*(self.notes[0].dropped if self.notes else ()), *stage.dropped),
            remark="; ".join(filter(None, ["after a withdrawal" * stage.relearns, warning])),
            privacy=model.privacy,
        )
        self.store.put(model, stage.number)
        self.store.put(note, stage.number)

    @contextmanager
    def saving(self) -> Iterator[None]:
        """A transaction that only a stage which still stands may enter."""
        with self.store.transaction():
            if open_stage(self.store) != self.stage:
                raise CancelledError
            yield
