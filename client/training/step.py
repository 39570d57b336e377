"""What a site holds through a stage, and the view of it that a method gets in each step."""

from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor, nn

from fedslide.client.cohorts.slide import Slide
from fedslide.client.training.buffer import Shelf
from fedslide.client.training.sampling import mixed_slide, pick, remembered_slide, slide_starts
from fedslide.client.training.stand_ins import StandIns
from fedslide.common.bags import Bag, Stack
from fedslide.common.hit import Output
from fedslide.common.learner import Learner
from fedslide.common.messages import Brief
from fedslide.common.methods.protocol import Examples


class Material:
    """All that a site trains on in one stage. It can be rebuilt from the site's store at any time."""

    def __init__(
        self,
        site: str,
        brief: Brief,
        slides: Sequence[Slide],
        shelves: Sequence[Shelf],
        load: Callable[[str], Bag],
        device: torch.device,
    ) -> None:
        self.brief, self.slides, self.load, self.device = brief, slides, load, device
        self.learner = Learner(brief.architecture, len(brief.classes), brief.text_width).to(device)
        self.prototypes = (torch.zeros(0, 0) if brief.prototypes is None else brief.prototypes).to(device)
        self.patients = torch.tensor(brief.patients, dtype=torch.float32, device=device)
        self.stand_ins = StandIns(brief.population, brief.classes, site) if brief.population else None

        self.labels = [brief.classes.index(slide.class_name) for slide in slides]
        self.shelves = {brief.classes.index(shelf.name): shelf for shelf in shelves if len(shelf)}
        self.starts = {label: slide_starts(shelf) for label, shelf in self.shelves.items()}
        self.real_shares = _shares(np.bincount(np.array(self.labels, dtype=int), minlength=len(brief.classes)))
        seen = [self.shelves[label].seen if label in self.shelves else 0 for label in range(len(brief.classes))]
        self.replay_shares = _shares(np.array(seen))
        # Real, replayed and synthetic bags are all of one length, so that length gives none of them away.
        lengths = [len(load(slide.path)) for slide in slides[:: len(slides) // 32 + 1]]
        lengths += [shelf.regions_seen // shelf.seen for shelf in self.shelves.values()]
        self.typical_regions = float(np.mean(lengths))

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
        regions: int,
        rng: np.random.Generator,
        generator: torch.Generator,
    ) -> None:
        self._material, self._regions, self._rng, self._generator = material, regions, rng, generator
        self.settings = material.brief.settings
        self.patients = material.patients
        self.prototypes = material.prototypes
        self.aligner: nn.Module = material.learner.aligner
        whole = [material.load(material.slides[index].path) for index in chosen]
        bags = [bag.select(pick(len(bag), regions, rng)) for bag in whole]
        self.real = self._examples(bags, [material.labels[index] for index in chosen], material.real_shares)

    def replay(self) -> Examples:
        return self._replayed(lambda label: mixed_slide(self._material.shelves[label], self._regions, self._rng))

    def replay_slides(self) -> Examples:
        shelves, starts = self._material.shelves, self._material.starts
        return self._replayed(lambda label: remembered_slide(shelves[label], starts[label], self._regions, self._rng))

    def _replayed(self, draw: Callable[[int], tuple[Bag, Tensor]]) -> Examples:
        shares = self._material.replay_shares
        if not shares.any():
            return self._examples([], [], shares)
        labels = self._rng.choice(len(shares), self.settings.replays_per_step, p=shares).tolist()
        bags, gradients = zip(*map(draw, labels), strict=True)
        return self._examples(bags, labels, shares, torch.stack(gradients))

    def stand_ins(self, labels: Tensor) -> Examples:
        source, brief = self._material.stand_ins, self._material.brief
        assert source is not None, "stand-ins need a method that uses statistics"
        contrasted = sorted(set(labels.tolist()))
        rehearsed = self._rng.integers(len(brief.classes), size=self.settings.stand_ins_per_step).tolist()
        rows = source.choose(contrasted, rehearsed, self._rng)
        bags = source.draw(rows, self._regions, brief.architecture.patches, self._generator)
        expected = np.full(len(brief.classes), len(rehearsed) / len(brief.classes))
        expected[contrasted] += 1
        population = source.population
        return self._examples(bags, population.labels[rows].tolist(), _shares(expected), population.references[rows])

    def forward(self, *examples: Examples, described: int = 0) -> Sequence[Output]:
        stack = Stack.of([bag for part in examples for bag in part.bags], self._material.device)
        if self.settings.slide_noise:
            # One shift for all of a bag's rows, as a change of stain or scanner would give.
            shape = (len(stack.regions), 1, stack.regions.shape[2])
            shift = (self.settings.slide_noise * torch.randn(shape, generator=self._generator)).to(stack.regions.device)
            patches = None if stack.patches is None else stack.patches + shift[:, None]
            stack = replace(stack, regions=stack.regions + shift, patches=patches)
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
