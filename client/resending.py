"""When the patients of a batch that was taken back may be sent again."""

from collections.abc import Collection, Iterable, Mapping, Set

from fedslide.client.cohorts.slide import patients_of
from fedslide.client.state import Batch, Cell, SentCell, TakenBack
from fedslide.common.store import Store


def patients_in(cell: Cell) -> frozenset[str]:
    return frozenset(patient for patient, _ in cell)


class Resending:
    """Two sums over nearly the same patients would give away the few that they differ by."""

    def __init__(self, store: Store, min_patients: int) -> None:
        self._store, self._min_patients = store, min_patients
        self._taken_back = [record.batch for record in store.all(TakenBack)]
        self.patients = patients_of(
            slide for batch in self._taken_back for slide in (*batch.training, *batch.validation)
        )
        sent = [record.members for record in store.all(SentCell)] if self.patients else []
        self._sent = [patients for patients in map(patients_in, sent) if not self.patients.isdisjoint(patients)]
        self._taken_back = [batch for batch in self._taken_back if not set(batch.cells()).isdisjoint(sent)]

    def too_close(self, patients: Set[str]) -> bool:
        return any(self._nearly(patients, earlier) for earlier in self._sent)

    def must_wait(self, classes: Mapping[str, Set[str]]) -> set[str]:
        """Of a would-be batch's training patients by class, the classes that may not go."""
        waiting = {label for label, patients in classes.items() if self.too_close(patients)}
        live = (
            [patients_in(cell) for batch in self._store.all(Batch) for cell in batch.cells()]
            if self._taken_back
            else []
        )
        # Classes that each differ enough can still add up to nearly a whole earlier batch.
        for earlier in (patients_of(batch.training) for batch in self._taken_back):
            sharing = {label for label in classes.keys() - waiting if not earlier.isdisjoint(classes[label])}
            if self._nearly(_union_meeting(earlier, [*live, *(classes[label] for label in sharing)]), earlier):
                waiting |= sharing
        return waiting

    def _nearly(self, one: Set[str], other: Set[str]) -> bool:
        return 0 < len(one ^ other) < self._min_patients


def _union_meeting(patients: Collection[str], sets: Iterable[Set[str]]) -> set[str]:
    return set().union(*(each for each in sets if not each.isdisjoint(patients)))
