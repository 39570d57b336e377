"""How releases descend from one another."""

from fedslide.common.storage.store import Store
from fedslide.common.sums.batches import BatchName
from fedslide.server.history.records import Contribution, ReleaseNote, Stage, Withdrawn, open_stage


def ancestry(store: Store, number: int) -> list[ReleaseNote]:
    """That release, and those that it descends from, newest first."""
    notes = []
    while number:
        notes.append(store.require(ReleaseNote, number))
        number = notes[-1].parent
    return notes


def withdrawn(store: Store) -> set[BatchName]:
    return {record.batch for record in store.all(Withdrawn)}


def erased(store: Store) -> set[BatchName]:
    """The withdrawn batches that no release may go on holding."""
    return {record.batch for record in store.all(Withdrawn) if record.erased}


def erased_in(store: Store, note: ReleaseNote) -> list[BatchName]:
    return sorted(note.reached_by & erased(store))


def only_noised(store: Store) -> set[BatchName]:
    """The batches that have reached the model through noised totals alone."""
    notes, stage = store.all(ReleaseNote), open_stage(store)
    names = {batch.name for batch in stage.batches} if stage and stage.epsilons is not None else set()
    names = names.union(*(note.reached_by for note in notes if note.privacy))
    return names.difference(*(note.reached_by for note in notes if not note.privacy))


def starting_point(store: Store) -> tuple[ReleaseNote | None, tuple[Contribution, ...]]:
    """The last release that never saw an erased batch, and the other batches that came after it."""
    notes, gone, barred = ancestry(store, store.last(ReleaseNote)), withdrawn(store), erased(store)
    base = next((note for note in notes if barred.isdisjoint(note.reached_by)), None)
    held = {batch.name for batch in base.batches} if base else set()
    return base, tuple(batch for batch in (notes[0].batches if notes else ()) if batch.name not in gone | held)


def batches_of(store: Store, site: str) -> set[BatchName]:
    """Every batch of the site that any stage has taken."""
    from fedslide.common.sums.statistics import BatchStatistics  # It loads PyTorch, which `status` does without.

    names = {name for stage in store.all(Stage) for name in (*stage.dropped, *(batch.name for batch in stage.batches))}
    described = (str(key).rpartition("/") for key in store.keys(BatchStatistics))
    names |= {BatchName(owner, int(number)) for owner, _, number in described}
    return {name for name in names | withdrawn(store) if name.site == site}
