"""What a site holds through a stage."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import cache

import numpy as np
import torch

from fedslide.client.cohorts.slide import Slide
from fedslide.client.state import Profile
from fedslide.client.training.buffer import Shelf
from fedslide.client.training.sampling import Memory
from fedslide.client.training.stand_ins import StandIns
from fedslide.common.bags import Bag
from fedslide.common.learner import Learner
from fedslide.common.messages import Brief
from fedslide.common.methods.protocol import Kept


class Material:
    """All that a site trains on in one stage. It can be rebuilt from the site's store at any time."""

    def __init__(
        self,
        site: Profile,
        brief: Brief,
        slides: Sequence[Slide],
        shelves: Sequence[Shelf],
        load: Callable[[str], Bag],
        kept: Kept,
        device: torch.device,
    ) -> None:
        """`load` and `kept` give their tensors on the device."""
        self.kept = kept
        self.brief, self.slides, self.load, self.device = brief, slides, load, device
        self.pools = brief.architecture.kind != "hit"
        if self.pools:  # The network sees only a bag's mean, so that is all that is kept of it.
            self.load = cache(lambda path: Bag(load(path).regions.mean(0, keepdim=True)))
        self.learner = Learner(brief.architecture, len(brief.classes), brief.text_width).to(device)
        self.prototypes = (torch.zeros(0, 0) if brief.prototypes is None else brief.prototypes).to(device)
        self.patients = torch.tensor(brief.patients, dtype=torch.float32, device=device)
        self.stand_ins = StandIns(brief.population, brief.classes, site.name, device) if brief.population else None

        self.labels = [brief.classes.index(slide.class_name) for slide in slides]
        self.cells: dict[tuple[int, str | None], list[int]] = defaultdict(list)
        """The slides of each class from each centre."""
        for index, slide in enumerate(slides):
            self.cells[self.labels[index], slide.centre].append(index)
        self.min_patients = site.min_patients
        memories = {brief.classes.index(shelf.name): Memory(shelf, device) for shelf in shelves}
        self.memories = {
            label: memory for label, memory in memories.items() if len(memory.patients) >= site.min_patients
        }
        self.shelves = {label: memory.shelf for label, memory in self.memories.items()}
        self.real_shares = as_shares(np.bincount(np.array(self.labels, dtype=int), minlength=len(brief.classes)))
        seen = [self.shelves[label].seen if label in self.shelves else 0 for label in range(len(brief.classes))]
        self.replay_shares = as_shares(np.array(seen))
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


def as_shares(counts: np.ndarray) -> np.ndarray:
    return np.asarray(counts / max(counts.sum(), 1e-9))
