"""Synthetic bags of any class at any centre, drawn from the federation's cohort statistics."""

from collections import Counter
from collections.abc import Sequence

import numpy as np
import torch
from numpy.random import Generator
from torch import Tensor

from fedslide.common.bags import Bag, EvenBags, scale_rows
from fedslide.common.runtime.devices import sent
from fedslide.common.sums.population import Population
from fedslide.common.tasks.task import ClassName


class StandIns:
    def __init__(self, population: Population, classes: Sequence[ClassName], site: str, device: torch.device) -> None:
        self.labels, self._population, self._device = population.labels.numpy(), population.to(device), device
        self._tasks = [classes[label].task for label in population.labels.tolist()]
        of_class = np.arange(len(classes))[:, None] == population.labels.numpy()
        anywhere = of_class * population.patients.numpy()
        elsewhere = anywhere * (np.array(population.sites) != site)
        # A class that only this site holds has no other centre to be contrasted with.
        elsewhere = np.where(elsewhere.any(1, keepdims=True), elsewhere, anywhere)
        self._anywhere, self._elsewhere = (
            odds.cumsum(1) / odds.sum(1, keepdims=True) for odds in (anywhere, elsewhere)
        )

        # A batch has references once it is sealed.
        is_here = (np.array(population.sites) == site) & ~population.references.any(1).numpy()
        self.absent = sorted(np.flatnonzero(~is_here).tolist(), key=self._tasks.__getitem__)
        """The rows whose real slides this site cannot read."""

    def choose(self, contrasted: Sequence[int], rehearsed: Sequence[int], rng: Generator) -> list[int]:
        """Rows of the population: another centre's for each contrasted class, any centre's for each rehearsed one."""
        thresholds = np.concatenate([self._elsewhere[list(contrasted)], self._anywhere[list(rehearsed)]])
        return sorted((thresholds > rng.random((len(thresholds), 1))).argmax(1).tolist(), key=self._tasks.__getitem__)

    def references(self, rows: Sequence[int]) -> Tensor:
        return self._rows_of(self._population.references, rows)

    def _rows_of(self, table: Tensor, rows: Sequence[int]) -> Tensor:
        return table.index_select(0, sent(torch.tensor(rows, dtype=torch.long), self._device))

    def draw(self, rows: Sequence[int], regions: int, patches: int, generator: torch.Generator) -> Sequence[Bag]:
        """A slide mean, regions about it and patches about each region. `rows` are in order of task.

        With no regions, a bag is its slide mean alone.
        """
        if not rows:
            return []
        counts = Counter(self._tasks[row] for row in rows)
        tasks = [(self._population.variation[task], count) for task, count in counts.items()]
        slides = torch.cat([variation.slides.draw(count, generator) for variation, count in tasks])
        slides = slides.add_(self._rows_of(self._population.means, rows))[:, None]
        if not regions:
            return EvenBags(slides)
        offsets = torch.cat([variation.regions.draw(count * regions, generator) for variation, count in tasks])
        drawn = scale_rows(offsets.view(len(rows), regions, -1).add_(slides))
        variances = [variation.patch_variance for variation, count in tasks for _ in range(count)]
        if not patches or all(variance is None for variance in variances):
            return EvenBags(drawn)
        spreads = torch.stack([torch.zeros_like(slides[0, 0]) if each is None else each for each in variances]).sqrt()
        noise = drawn.new_empty(len(rows), regions, patches, drawn.shape[-1]).normal_(generator=generator)
        bags = EvenBags(drawn, scale_rows(noise.mul_(spreads[:, None, None]).add_(drawn[:, :, None]), out=noise))
        return bags.with_patches_where([variance is not None for variance in variances])
