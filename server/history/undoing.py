"""The ways back: calling a stage off, holding batches, withdrawal and rollback."""

from collections.abc import Collection, Iterable

from fedslide.common.model import Model
from fedslide.common.runtime.errors import InputError
from fedslide.common.storage.store import Store
from fedslide.common.sums.batches import BatchName
from fedslide.common.sums.statistics import BatchStatistics
from fedslide.server.history.lineage import ancestry, erased, erased_in, only_noised, withdrawn
from fedslide.server.history.records import Contribution, Hold, ReleaseNote, Stage, UsualDistance, Withdrawn, open_stage
from fedslide.server.history.tensors import BatchSums, Checkpoint, References


def hold(store: Store, batches: Iterable[Contribution], reason: str) -> None:
    for batch in batches:
        store.put(
            Hold(site=batch.site, batch=batch.offer.number, task=batch.offer.task, reason=reason), str(batch.name)
        )


def cancel(store: Store, stage: Stage) -> None:
    """A coordinator that is running it finds out at its next step."""
    with store.transaction():
        if open_stage(store) == stage:
            store.delete(Stage, stage.number)
            store.delete(Checkpoint, stage.number)


def withdraw(store: Store, names: Collection[BatchName], rebuild: bool = False, start_over: bool = False) -> None:
    """Drop all that is stored of these batches. The next stage makes a release without them.

    What reached only noised totals cannot be subtracted, and training again costs others' budgets. So it stays in
    the model, unless `rebuild` is asked for.
    """
    with store.transaction():
        staying = set() if rebuild else only_noised(store).intersection(names) - erased(store)
        for name in names:
            store.put(Withdrawn(batch=name, erased=name not in staying, starts_over=start_over), str(name))
            for kind in (BatchStatistics, BatchSums, References, UsualDistance, Hold):
                store.delete(kind, str(name))
        if stage := open_stage(store):
            seen = {*stage.dropped, *(batch.name for batch in stage.batches)}
            if not seen.union(*(note.reached_by for note in ancestry(store, stage.parent))).isdisjoint(
                set(names) - staying
            ):
                cancel(store, stage)


def roll_back(store: Store, number: int) -> int:
    """Publish an earlier release again, under the next number, which this gives. Later batches are held."""
    with store.transaction():
        newest = store.last(ReleaseNote)
        if not 1 <= number <= newest:
            raise InputError(
                f"There is no release {number}. "
                + (f"Choose one from 1 to {newest}." if newest else "There are none yet.")
            )
        note, current = store.require(ReleaseNote, number), store.require(ReleaseNote, newest)
        if names := erased_in(store, note):
            raise InputError(
                f"Release {number} holds {', '.join(map(str, names))}, which was withdrawn. Choose another."
            )
        if number == newest:
            raise InputError(f"Release {number} is the newest already. Choose an earlier one.")
        if stage := open_stage(store):
            cancel(store, stage)
        undone = [
            batch for batch in current.batches if batch not in note.batches and batch.name not in withdrawn(store)
        ]
        hold(store, undone, f"it was undone by the rollback to release {number}")
        for batch in note.batches:
            store.delete(Hold, str(batch.name))
        store.put(store.require(Model, number).replace(release=newest + 1), newest + 1)
        if checkpoint := store.get(Checkpoint, number):
            store.put(checkpoint, newest + 1)
        store.put(note.replace(number=newest + 1, base=number, remark=f"a rollback to release {number}"), newest + 1)
    return newest + 1
