"""When the patients of a batch that was taken back may be sent again."""

from collections.abc import Iterator, Mapping, Sequence, Set
from itertools import combinations

from fedslide.client.batches.records import Batch, Cell, SentCell, TakenBack
from fedslide.client.cohorts.slide import patients_of
from fedslide.common.storage.store import Store

MOST_CLASSES_COMBINED = 8


def patients_in(cell: Cell) -> frozenset[str]:
    return frozenset(patient for patient, _ in cell)


class Resending:
    """Two sums over nearly the same patients would give away the few that they differ by."""

    def __init__(self, store: Store, min_patients: int) -> None:
        self._store, self._min_patients = store, min_patients
        self._taken_back = [record.batch for record in store.all(TakenBack)]
        self.patients = patients_of(slide for batch in self._taken_back for slide in batch.slides)
        sent = [record.members for record in store.all(SentCell)] if self.patients else []
        self._sent = [patients for patients in map(patients_in, sent) if not self.patients.isdisjoint(patients)]
        self._taken_back = [batch for batch in self._taken_back if not set(batch.cells()).isdisjoint(sent)]

    def too_close(self, patients: Set[str]) -> bool:
        return any(self._nearly(patients, earlier) for earlier in self._sent)

    def must_wait(self, classes: Mapping[str, Set[str]]) -> set[str]:
        """Of a would-be batch's training patients by class, the classes that may not go."""
        waiting = {label for label, patients in classes.items() if self.too_close(patients)}
        while added := self._adding_up({label: own for label, own in classes.items() if label not in waiting}):
            waiting |= added
        return waiting

    def _adding_up(self, classes: Mapping[str, Set[str]]) -> set[str]:
        """Classes that each differ enough can still add up, with others sent, to nearly some old ones."""
        for batch in self._taken_back:
            own = [patients_in(cell) for cell in batch.cells()]
            others = [
                patients_in(cell)
                for other in (*self._store.all(Batch), *self._taken_back)
                if other != batch
                for cell in other.cells()
            ]
            for earlier in _unions(own):
                inside = {label for label, patients in classes.items() if _mostly_in(patients, earlier)}
                total = set().union(*(classes[label] for label in inside))
                for patients in others:
                    if total.isdisjoint(patients) and _mostly_in(patients, earlier):
                        total |= patients
                if inside and self._nearly(total, earlier):
                    return inside
        return set()

    def _nearly(self, one: Set[str], other: Set[str]) -> bool:
        return 0 < len(one ^ other) < self._min_patients


def _mostly_in(part: Set[str], whole: Set[str]) -> bool:
    return 2 * len(part & whole) >= len(part)


def _unions(sets: Sequence[Set[str]]) -> Iterator[set[str]]:
    """Every one or, where they are too many, those of one, two or all of the sets."""
    sizes = range(1, len(sets) + 1) if len(sets) <= MOST_CLASSES_COMBINED else (1, 2, len(sets))
    return (set().union(*chosen) for size in sizes for chosen in combinations(sets, size))
