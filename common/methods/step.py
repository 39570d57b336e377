"""The part of a training step that needs no real slides. A site adds its own, and the coordinator has none."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Protocol

import numpy as np
import torch
from torch import Tensor, nn

from fedslide.common.bags import Bag, Stack
from fedslide.common.methods.protocol import Examples, Kept
from fedslide.common.methods.stand_ins import StandIns
from fedslide.common.networks.classifier import Output, Pass
from fedslide.common.networks.descent import flat_gradient
from fedslide.common.networks.learner import Learner
from fedslide.common.networks.pace import training_precision
from fedslide.common.networks.sampling import pick
from fedslide.common.runtime.devices import sent
from fedslide.common.settings import Settings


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


class Supplied(Protocol):
    """What stays the same through a stage."""

    settings: Settings
    learner: Learner
    device: torch.device
    patients: Tensor
    prototypes: Tensor
    stand_ins: StandIns | None
    kept: Kept


def as_shares(counts: np.ndarray) -> np.ndarray:
    return np.asarray(counts / max(counts.sum(), 1e-9))


class StandInStep:
    """The `Step` of the method protocol, with stand-ins for real slides. Nothing in it waits for a GPU."""

    def __init__(self, supplied: Supplied, state: RoundState) -> None:
        self._state, self._device, self._stand_ins = state, supplied.device, supplied.stand_ins
        self.settings, self.rng, self.kept = supplied.settings, state.rng, supplied.kept
        self.patients, self.prototypes = supplied.patients, supplied.prototypes
        self.network = supplied.learner.network
        self.aligner: nn.Module = supplied.learner.aligner

    @cached_property
    def real(self) -> Examples:
        known = len(self.patients)
        drawn = self.rng.integers(known, size=self.settings.bags_per_step).tolist()
        return self._drawn(self._source.choose([], drawn, self.rng), np.ones(known))

    @property
    def drift(self) -> Tensor:
        return self._state.weights - self._state.received

    def sampled(self, bags: Sequence[Bag], labels: Sequence[int]) -> Examples:
        counts = np.bincount(np.array(labels, dtype=int), minlength=len(self.patients))
        if not self.network.needs_only_the_mean:
            bags = [bag.select(pick(len(bag), self._state.regions, self.rng)) for bag in bags]
        return self._examples(bags, labels, as_shares(counts))

    def every_class_and_centre(self) -> tuple[Examples, Examples]:
        return self.real, self.stand_ins(range(len(self.patients)))

    def replay(self) -> Examples:
        return self.sampled([], [])

    def replay_slides(self) -> Examples:
        return self.replay()

    @property
    def _source(self) -> StandIns:
        assert self._stand_ins is not None, "stand-ins need a method whose supplies have them"
        return self._stand_ins

    def stand_ins(self, classes: Sequence[int]) -> Examples:
        known = len(self.patients)
        rehearsed = self.rng.integers(known, size=self.settings.stand_ins_per_step).tolist()
        expected = np.full(known, len(rehearsed) / known)
        expected[list(classes)] += 1
        return self._drawn(self._source.choose(classes, rehearsed, self.rng), expected)

    def _drawn(self, rows: list[int], expected: np.ndarray) -> Examples:
        source, regions = self._source, 0 if self.network.needs_only_the_mean else self._state.regions
        bags = source.draw(rows, regions, self.network.architecture.patches, self._state.generator)
        return self._examples(bags, source.labels[rows].tolist(), as_shares(expected), source.references(rows))

    def forward(self, *examples: Examples, described: int = 0, asynchronous: bool = False) -> Sequence[Output]:
        device = self._device
        stack = Stack.joined([part.bags for part in examples], device)
        stack.shift(self.settings.slide_noise / self.network.architecture.gain, self._state.generator)
        with training_precision(self.network.architecture, device):
            output = self.network(stack, Pass(described, self.settings.patch_gradient_share, asynchronous))
        sizes = [len(part.bags) for part in examples]
        return [Output(*part) for part in zip(*(field.float().split(sizes) for field in output), strict=True)]

    def gradient(self, loss: Tensor) -> Tensor:
        return flat_gradient(loss, self._state.parameters)

    def _examples(
        self, bags: Sequence[Bag], labels: Sequence[int], shares: np.ndarray, references: Tensor | None = None
    ) -> Examples:
        device = self._device
        return Examples(
            bags,
            sent(torch.tensor(labels, dtype=torch.long), device),
            sorted(set(labels)),
            sent(torch.tensor(shares, dtype=torch.float32), device),
            torch.zeros(len(bags), self.network.architecture.width, device=device)
            if references is None
            else references,
        )
