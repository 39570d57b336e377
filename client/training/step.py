"""The view of a site that a method gets in each step."""

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from torch import Tensor, nn

from fedslide.client.training.sampling import Replay, ReplaySource
from fedslide.client.training.stand_ins import StandIns
from fedslide.client.training.training_set import TrainingSet, as_shares
from fedslide.common.bags import Bag, Stack
from fedslide.common.methods.protocol import Examples
from fedslide.common.networks.classifier import Output, Pass
from fedslide.common.networks.descent import flat_gradient
from fedslide.common.networks.sampling import pick
from fedslide.common.runtime.devices import sent, trains_in_bfloat16


@dataclass(frozen=True)
class RoundState:
    """What a round's steps share."""

    received: Tensor
    weights: Tensor
    parameters: Sequence[nn.Parameter]
    """Views of `weights`."""
    regions: int
    """How many a step takes from each bag."""
    rng: np.random.Generator
    generator: torch.Generator


class SiteStep:
    """The `Step` of the method protocol. Nothing in it waits for a GPU."""

    def __init__(self, data: TrainingSet, state: RoundState, chosen: Sequence[int], replays: Sequence[Replay]) -> None:
        self._data, self._state, self._chosen, self._replays = data, state, chosen, replays
        self.settings, self.rng, self.kept = data.plan.settings, state.rng, data.kept
        self.patients, self.prototypes = data.patients, data.prototypes
        self.network = data.learner.network
        self.aligner: nn.Module = data.learner.aligner

    @cached_property
    def real(self) -> Examples:
        return self._real(self._chosen)

    @property
    def drift(self) -> Tensor:
        return self._state.weights - self._state.received

    def _real(self, chosen: Sequence[int]) -> Examples:
        data = self._data
        bags = [data.draw(index, self._state.regions, self.rng) for index in chosen]
        return self._examples(bags, [data.labels[index] for index in chosen], data.real_shares)

    def sampled(self, bags: Sequence[Bag], labels: Sequence[int]) -> Examples:
        counts = np.bincount(np.array(labels, dtype=int), minlength=len(self.patients))
        if not self._data.pools:
            bags = [bag.select(pick(len(bag), self._state.regions, self.rng)) for bag in bags]
        return self._examples(bags, labels, as_shares(counts))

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

    def _replayed(
        self, draw: Callable[[ReplaySource, range, int, np.random.Generator], tuple[Bag, Tensor]]
    ) -> Examples:
        replay_sources = self._data.replay_sources
        drawn = [draw(replay_sources[label], anchor, self._state.regions, self.rng) for label, anchor in self._replays]
        gradients = torch.stack([gradient for _, gradient in drawn]) if drawn else None
        labels = [replay.label for replay in self._replays]
        return self._examples([bag for bag, _ in drawn], labels, self._data.replay_shares, gradients)

    @property
    def _source(self) -> StandIns:
        assert self._data.stand_ins is not None, "stand-ins need a method whose supplies have them"
        return self._data.stand_ins

    def stand_ins(self, classes: Sequence[int]) -> Examples:
        known = len(self.patients)
        rehearsed = self.rng.integers(known, size=self.settings.stand_ins_per_step).tolist()
        expected = np.full(known, len(rehearsed) / known)
        expected[list(classes)] += 1
        return self._drawn(self._source.choose(classes, rehearsed, self.rng), expected)

    def _drawn(self, rows: list[int], expected: np.ndarray) -> Examples:
        source, regions = self._source, 0 if self._data.pools else self._state.regions
        bags = source.draw(rows, regions, self.network.architecture.patches, self._state.generator)
        return self._examples(bags, source.labels[rows].tolist(), as_shares(expected), source.references(rows))

    def forward(self, *examples: Examples, described: int = 0, asynchronous: bool = False) -> Sequence[Output]:
        device = self._data.device
        stack = Stack.of([bag for part in examples for bag in part.bags], device)
        stack = stack.shifted(self.settings.slide_noise / self.network.architecture.gain, self._state.generator)
        with torch.autocast(device.type, torch.bfloat16) if trains_in_bfloat16(device) else nullcontext():
            output = self.network(stack, Pass(described, self.settings.patch_gradient_share, asynchronous))
        sizes = [len(part.bags) for part in examples]
        return [Output(*part) for part in zip(*(field.float().split(sizes) for field in output), strict=True)]

    def gradient(self, loss: Tensor) -> Tensor:
        return flat_gradient(loss, self._state.parameters)

    def _examples(
        self, bags: Sequence[Bag], labels: Sequence[int], shares: np.ndarray, references: Tensor | None = None
    ) -> Examples:
        device = self._data.device
        return Examples(
            bags,
            sent(torch.tensor(labels, dtype=torch.long), device),
            sorted(set(labels)),
            sent(torch.tensor(shares, dtype=torch.float32), device),
            torch.zeros(len(bags), self.network.architecture.width, device=device)
            if references is None
            else references,
        )
