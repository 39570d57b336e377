"""Drawing a step's examples from the stage's slides and from the replay buffer."""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from itertools import accumulate, pairwise
from typing import NamedTuple

import numpy as np
import torch
from numpy.random import Generator
from numpy.typing import NDArray
from torch import Tensor

from fedslide.common.bags import Bag, EvenBags
from fedslide.common.methods.class_buffer import ClassBuffer
from fedslide.common.networks.sampling import pick
from fedslide.common.networks.schedule import steps_in_a_round
from fedslide.common.runtime.devices import sent
from fedslide.common.settings import Settings


class Replay(NamedTuple):
    label: int
    anchor: range
    """The rows of the stored slide that it starts from."""


def schedule(slides: int, sites: int, settings: Settings, rng: Generator) -> list[list[int]]:
    """Each step's slides. Every slide is seen in every round, so that an update sums over the whole batch."""
    size = min(settings.bags_per_step, slides)
    steps = steps_in_a_round(slides, sites, settings)
    epochs = math.ceil(steps * size / max(slides, 1))
    order = [index for _ in range(epochs) for index in rng.permutation(slides).tolist()]
    return [order[step * size : (step + 1) * size] for step in range(steps)]


class ReplaySource:
    """One class's rows among all the buffered regions, which begin at `start`."""

    def __init__(self, buffer: ClassBuffer, start: int = 0) -> None:
        self._rows = range(start, start + len(buffer))
        lengths = buffer.slides.unique_consecutive(return_counts=True)[1].tolist()
        by_patient = defaultdict(list)
        owners = buffer.patients.tolist()
        for first, stop in pairwise(accumulate(lengths, initial=0)):
            by_patient[owners[first]].append(self._rows[first:stop])
        self.patients: list[list[range]] = list(by_patient.values())
        """For each patient, the rows of each of their slides."""

    def mixed_slide(self, anchor: range, regions: int, rng: Generator) -> NDArray[np.int64]:
        """One of the anchor's regions, among others from the whole class."""
        rows = pick(len(self._rows), regions, rng, self._rows.start)
        rows[0] = anchor[rng.integers(len(anchor))]
        return rows

    def remembered_slide(self, anchor: range, regions: int, rng: Generator) -> NDArray[np.int64]:
        """The anchor's regions, and its neighbours' where they are too few.

        Mixing a whole class averages away how its slides differ, which makes replay too easy.
        """
        length = min(max(len(anchor), regions // 2), len(self._rows))
        return pick(length, regions, rng, min(anchor.start, self._rows.stop - length))


class BufferedRegions:
    """Every class's buffer in one table on the device, so that a step's replays are one look-up."""

    def __init__(self, buffers: Sequence[ClassBuffer], device: torch.device) -> None:
        joined = ClassBuffer.joined(buffers)
        self._table, self._has_patches = joined.to(device), joined.has_patches.numpy()

    def pseudo_slides(self, rows: NDArray[np.int64]) -> tuple[Sequence[Bag], Tensor]:
        """The regions `rows [B, N]` as bags, and for each the mean of its regions' slides' gradients."""
        table, whole = self._table, list(map(all, self._has_patches[rows].tolist()))
        indices = sent(torch.from_numpy(rows.ravel()), table.regions.device)

        def taken(field: Tensor) -> Tensor:
            return torch.unflatten(field.index_select(0, indices).float(), 0, rows.shape)

        bags = EvenBags(taken(table.regions), taken(table.patches) if any(whole) else None)
        return bags.with_patches_where(whole), taken(table.gradients).mean(1)


def replay_schedule(
    replay_sources: Mapping[int, ReplaySource],
    shares: np.ndarray,
    steps: int,
    each: int,
    min_patients: int,
    rng: Generator,
) -> list[list[Replay]]:
    """Each step's replays. A class is drawn `min_patients` patients at a time, so no update rests on fewer."""
    drawn = []
    for label in (
        rng.choice(len(shares), math.ceil(steps * each / min_patients), p=shares).tolist() if replay_sources else ()
    ):
        patients = replay_sources[label].patients
        for patient in rng.choice(len(patients), min_patients, replace=False).tolist():
            drawn.append(Replay(label, patients[patient][rng.integers(len(patients[patient]))]))
    order = rng.permutation(len(drawn)).tolist()
    return [[drawn[index] for index in order[step::steps]] for step in range(steps)]
