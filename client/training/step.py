"""What a site holds through a stage, and the view of it that a method gets in each step."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import cache, cached_property

import numpy as np
import torch
from torch import Tensor, nn

from fedslide.client.cohorts.slide import Slide
from fedslide.client.state import Profile
from fedslide.client.training.buffer import Shelf
from fedslide.client.training.sampling import Memory, Replay, pick
from fedslide.client.training.stand_ins import StandIns
from fedslide.common.bags import Bag, Stack
from fedslide.common.classifier import Output
from fedslide.common.learner import Learner
from fedslide.common.messages import Brief
from fedslide.common.methods.protocol import Examples


class Material:
    """All that a site trains on in one stage. It can be rebuilt from the site's store at any time."""

    def __init__(
        self,
        site: Profile,
        brief: Brief,
        slides: Sequence[Slide],
        shelves: Sequence[Shelf],
        load: Callable[[str], Bag],
        device: torch.device,
    ) -> None:
        self.brief, self.slides, self.load, self.device = brief, slides, load, device
        self.pools = brief.architecture.kind != "hit"
        if self.pools:  # The network sees only a bag's mean, so that is all that is kept of it.
            self.load = cache(lambda path: Bag(load(path).regions.mean(0, keepdim=True)))
        self.learner = Learner(brief.architecture, len(brief.classes), brief.text_width).to(device)
        self.prototypes = (torch.zeros(0, 0) if brief.prototypes is None else brief.prototypes).to(device)
        self.patients = torch.tensor(brief.patients, dtype=torch.float32, device=device)
        self.stand_ins = StandIns(brief.population, brief.classes, site.name) if brief.population else None

        self.labels = [brief.classes.index(slide.class_name) for slide in slides]
        self.cells: dict[tuple[int, str | None], list[int]] = defaultdict(list)
        """The slides of each class from each centre."""
        for index, slide in enumerate(slides):
            self.cells[self.labels[index], slide.centre].append(index)
        self.min_patients = site.min_patients
        memories = {brief.classes.index(shelf.name): Memory(shelf) for shelf in shelves}
        self.memories = {
            label: memory for label, memory in memories.items() if len(memory.patients) >= site.min_patients
        }
        self.shelves = {label: memory.shelf for label, memory in self.memories.items()}
        self.real_shares = _shares(np.bincount(np.array(self.labels, dtype=int), minlength=len(brief.classes)))
        seen = [self.shelves[label].seen if label in self.shelves else 0 for label in range(len(brief.classes))]
        self.replay_shares = _shares(np.array(seen))
        # Real, replayed and synthetic bags are all of one length, so that length gives none of them away.
        lengths = [len(self.load(slide.path)) for slide in slides[:: len(slides) // 32 + 1]]
        lengths += [shelf.regions_seen // shelf.seen for shelf in self.shelves.values()]
        self.typical_regions = float(np.mean(lengths or [1]))

    @property
    def numbers(self) -> int:
        stored = sum(shelf.regions.numel() + shelf.patches.numel() for shelf in self.shelves.values()) // 2
        variation = self.brief.population.variation.values() if self.brief.population else ()
        scatter = sum(part.slides.directions.numel() + part.regions.directions.numel() for part in variation)
        return stored + scatter + 2 * sum(parameter.numel() for parameter in self.learner.parameters())


def _shares(counts: np.ndarray) -> np.ndarray:
    return np.asarray(counts / max(counts.sum(), 1e-9))


class SiteStep:
    """The `Step` of the method protocol."""

    def __init__(
        self,
        material: Material,
        chosen: Sequence[int],
        replays: Sequence[Replay],
        regions: int,
        rng: np.random.Generator,
        generator: torch.Generator,
    ) -> None:
        self._material, self._regions, self._rng, self._generator = material, regions, rng, generator
        self.settings = material.brief.settings
        self.patients = material.patients
        self.prototypes = material.prototypes
        self.aligner: nn.Module = material.learner.aligner
        self._chosen, self._replays = chosen, replays

    @cached_property
    def real(self) -> Examples:
        return self._real(self._chosen)

    def _real(self, chosen: Sequence[int]) -> Examples:
        material = self._material
        bags = [material.load(material.slides[index].path) for index in chosen]
        if not material.pools:
            bags = [bag.select(pick(len(bag), self._regions, self._rng)) for bag in bags]
        return self._examples(bags, [material.labels[index] for index in chosen], material.real_shares)

    def every_class_and_centre(self) -> tuple[Examples, Examples]:
        count, cells = self.settings.bags_per_centre, self._material.cells.values()
        picked = [cell[index] for cell in cells for index in pick(len(cell), count, self._rng).tolist()]
        real = self._real([*self._chosen, *picked])
        rows = [row for row in self._source.absent for _ in range(count)]
        labels = self._source.population.labels[rows].numpy()
        return real, self._drawn(rows, np.bincount(labels, minlength=len(self.patients)))

    def replay(self) -> Examples:
        return self._replayed(Memory.mixed_slide)

    def replay_slides(self) -> Examples:
        return self._replayed(Memory.remembered_slide)

    def _replayed(self, draw: Callable[[Memory, range, int, np.random.Generator], tuple[Bag, Tensor]]) -> Examples:
        drawn = [
            draw(self._material.memories[label], anchor, self._regions, self._rng) for label, anchor in self._replays
        ]
        gradients = torch.stack([gradient for _, gradient in drawn]) if drawn else None
        labels = [replay.label for replay in self._replays]
        return self._examples([bag for bag, _ in drawn], labels, self._material.replay_shares, gradients)

    @property
    def _source(self) -> StandIns:
        assert self._material.stand_ins is not None, "stand-ins need a method that uses statistics"
        return self._material.stand_ins

    def stand_ins(self, labels: Tensor) -> Examples:
        classes, contrasted = len(self.patients), sorted(set(labels.tolist()))
        rehearsed = self._rng.integers(classes, size=self.settings.stand_ins_per_step).tolist()
        expected = np.full(classes, len(rehearsed) / classes)
        expected[contrasted] += 1
        return self._drawn(self._source.choose(contrasted, rehearsed, self._rng), expected)

    def _drawn(self, rows: list[int], expected: np.ndarray) -> Examples:
        regions, population = 0 if self._material.pools else self._regions, self._source.population
        bags = self._source.draw(rows, regions, self._material.brief.architecture.patches, self._generator)
        return self._examples(bags, population.labels[rows].tolist(), _shares(expected), population.references[rows])

    def forward(self, *examples: Examples, described: int = 0) -> Sequence[Output]:
        stack = Stack.of([bag for part in examples for bag in part.bags], self._material.device)
        stack = stack.shifted(self.settings.slide_noise / self._material.brief.architecture.gain, self._generator)
        sizes = [len(part.bags) for part in examples]
        fields = (field.split(sizes) for field in self._material.learner.network(stack, described))
        return [Output(*part) for part in zip(*fields, strict=True)]

    def _examples(
        self, bags: Sequence[Bag], labels: Sequence[int], shares: np.ndarray, references: Tensor | None = None
    ) -> Examples:
        device = self._material.device
        if references is None:
            references = torch.zeros(len(bags), self._material.brief.architecture.width)
        return Examples(
            bags,
            torch.tensor(labels, dtype=torch.long, device=device),
            torch.tensor(shares, dtype=torch.float32, device=device),
            references.to(device),
        )
