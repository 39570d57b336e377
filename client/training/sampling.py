"""Drawing a step's examples from the stage's slides and from the replay buffer."""

import math
from collections import defaultdict
from collections.abc import Mapping
from itertools import accumulate, pairwise
from typing import NamedTuple

import numpy as np
import torch
from numpy.random import Generator
from torch import Tensor

from fedslide.common.bags import Bag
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
    """One class's buffer, indexed for drawing pseudo-slides."""

    def __init__(self, buffer: ClassBuffer, device: torch.device) -> None:
        self.buffer, self._has_patches = buffer.to(device), buffer.has_patches.numpy()
        lengths = buffer.slides.unique_consecutive(return_counts=True)[1].tolist()
        by_patient = defaultdict(list)
        owners = buffer.patients.tolist()
        for start, stop in pairwise(accumulate(lengths, initial=0)):
            by_patient[owners[start]].append(range(start, stop))
        self.patients: list[list[range]] = list(by_patient.values())
        """For each patient, the rows of each of their slides."""

    def mixed_slide(self, anchor: range, regions: int, rng: Generator) -> tuple[Bag, Tensor]:
        """One of the anchor's regions, among others from the whole class."""
        rows = pick(len(self.buffer), regions, rng)
        rows[0] = anchor[rng.integers(len(anchor))]
        return self._pseudo_slide(rows)

    def remembered_slide(self, anchor: range, regions: int, rng: Generator) -> tuple[Bag, Tensor]:
        """The anchor's regions, and its neighbours' where they are too few.

        Mixing a whole class averages away how its slides differ, which makes replay too easy.
        """
        length = min(max(len(anchor), regions // 2), len(self.buffer))
        return self._pseudo_slide(pick(length, regions, rng, start=min(anchor.start, len(self.buffer) - length)))

    def _pseudo_slide(self, rows: Tensor) -> tuple[Bag, Tensor]:
        """These regions as a bag, and the mean of their slides' gradients."""
        buffer, whole = self.buffer, self._has_patches[rows.numpy()].all()
        rows = sent(rows, buffer.regions.device)
        patches = buffer.patches.index_select(0, rows).float() if whole else None
        gradient = buffer.gradients.index_select(0, rows).float().mean(0)
        return Bag(buffer.regions.index_select(0, rows).float(), patches), gradient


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
