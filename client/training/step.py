"""The view of a site that a method gets in each step."""

from collections.abc import Callable, Sequence
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from fedslide.client.training.sampling import Replay, ReplaySource
from fedslide.client.training.training_set import TrainingSet
from fedslide.common.methods.protocol import Examples
from fedslide.common.methods.step import RoundState, StandInStep
from fedslide.common.networks.sampling import pick


class SiteStep(StandInStep):
    def __init__(self, data: TrainingSet, state: RoundState, chosen: Sequence[int], replays: Sequence[Replay]) -> None:
        super().__init__(data, state)
        self._data, self._chosen, self._replays = data, chosen, replays

    @cached_property
    def real(self) -> Examples:
        return self._real(self._chosen)

    def _real(self, chosen: Sequence[int]) -> Examples:
        data = self._data
        bags = data.draw(chosen, self._state.regions, self.rng)
        return self._examples(bags, [data.labels[index] for index in chosen], data.real_shares)

    def every_class_and_centre(self) -> tuple[Examples, Examples]:
        count, cells = self.settings.bags_per_centre, self._data.cells.values()
        picked = [cell[index] for cell in cells for index in pick(len(cell), count, self.rng).tolist()]
        real = self._real([*self._chosen, *picked])
        rows = [row for row in self._source.absent for _ in range(count)]
        return real, self._drawn(rows, np.bincount(self._source.labels[rows], minlength=len(self.patients)))

    def replay(self) -> Examples:
        return self._replayed(ReplaySource.mixed_slide)

    def replay_slides(self) -> Examples:
        return self._replayed(ReplaySource.remembered_slide)

    def _replayed(self, draw: Callable[[ReplaySource, range, int, np.random.Generator], NDArray[np.int64]]) -> Examples:
        data, regions = self._data, self._state.regions
        rows = np.array(
            [draw(data.replay_sources[label], anchor, regions, self.rng) for label, anchor in self._replays]
        )
        bags, gradients = data.buffered.pseudo_slides(rows) if data.buffered and self._replays else ([], None)
        return self._examples(bags, [replay.label for replay in self._replays], data.replay_shares, gradients)
