"""What a site holds through a stage."""

from collections import defaultdict
from collections.abc import Sequence
from itertools import accumulate

import numpy as np
import torch

from fedslide.client.batches.records import Profile
from fedslide.client.cohorts.loader import BagLoader
from fedslide.client.cohorts.slide import Slide
from fedslide.client.training.sampling import BufferedRegions, ReplaySource
from fedslide.common.bags import Bag
from fedslide.common.exchange.messages import TrainingPlan
from fedslide.common.methods.class_buffer import ClassBuffer
from fedslide.common.methods.protocol import Kept
from fedslide.common.methods.stand_ins import StandIns
from fedslide.common.methods.step import as_shares
from fedslide.common.networks.learner import Learner
from fedslide.common.networks.sampling import pick


class TrainingSet:
    """All that a site trains on in one stage. It can be rebuilt from the site's store at any time."""

    def __init__(
        self,
        site: Profile,
        plan: TrainingPlan,
        slides: Sequence[Slide],
        buffers: Sequence[ClassBuffer],
        loader: BagLoader,
        kept: Kept,
        device: torch.device,
    ) -> None:
        """`kept` gives its tensors on the device."""
        self.kept, self.settings = kept, plan.settings
        self.plan, self.slides, self.device = plan, slides, device
        self._loader, self._means = loader, dict[int, Bag]()
        self.learner = Learner(plan.architecture, len(plan.classes), plan.text_width).to(device)
        self.pools = self.learner.network.needs_only_the_mean
        self.prototypes = (torch.zeros(0, 0) if plan.prototypes is None else plan.prototypes).to(device)
        self.patients = torch.tensor(plan.patients, dtype=torch.float32, device=device)
        self.stand_ins = StandIns(plan.population, plan.classes, site.name, device) if plan.population else None

        self.labels = [plan.classes.index(slide.class_name) for slide in slides]
        self.cells: dict[tuple[int, str | None], list[int]] = defaultdict(list)
        """The slides of each class from each centre."""
        for index, slide in enumerate(slides):
            self.cells[self.labels[index], slide.centre].append(index)
        self.min_patients = site.min_patients
        replayed = {
            plan.classes.index(buffer.name): buffer
            for buffer in buffers
            if len(buffer.patients.unique()) >= site.min_patients
        }
        starts = accumulate(map(len, replayed.values()), initial=0)
        self.replay_sources = {label: ReplaySource(buffer, next(starts)) for label, buffer in replayed.items()}
        self.buffered = BufferedRegions(list(replayed.values()), device) if replayed else None
        self._stored = sum(buffer.regions.numel() + buffer.patches.numel() for buffer in replayed.values()) // 2
        self.real_shares = as_shares(np.bincount(np.array(self.labels, dtype=int), minlength=len(plan.classes)))
        seen = [replayed[label].seen if label in replayed else 0 for label in range(len(plan.classes))]
        self.replay_shares = as_shares(np.array(seen) ** (1 - plan.settings.replay_balance) * np.sign(seen))
        # Real, replayed and synthetic bags are all of one length, so that length gives none of them away.
        lengths = [loader.length(slide) for slide in slides[:: len(slides) // 32 + 1]]
        lengths += [buffer.regions_seen // buffer.seen for buffer in replayed.values()]
        self.typical_regions = float(np.mean(lengths or [1]))

    def draw(self, chosen: Sequence[int], regions: int, rng: np.random.Generator) -> list[Bag]:
        """Some regions of each of these slides or, for a network that pools, just their mean."""
        if self.pools:
            return list(map(self._mean, chosen))
        slides = [self.slides[index] for index in chosen]
        return self._loader.samples(slides, lambda length: pick(length, regions, rng), self.device)

    def _mean(self, index: int) -> Bag:
        if index not in self._means:
            self._means[index] = Bag(self._loader.bag(self.slides[index]).regions.mean(0, keepdim=True)).to(self.device)
        return self._means[index]

    @property
    def numbers(self) -> int:
        variation = self.plan.population.variation.values() if self.plan.population else ()
        scatter = sum(part.slides.directions.numel() + part.regions.directions.numel() for part in variation)
        return self._stored + scatter + 2 * sum(parameter.numel() for parameter in self.learner.parameters())
