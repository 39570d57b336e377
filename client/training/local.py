"""A site's rounds of training."""

import numpy as np
import torch
from torch import Tensor

from fedslide.client.batches.records import Cell, Seal
from fedslide.client.batches.registry import BatchRegistry
from fedslide.client.cohorts.cache import Cache
from fedslide.client.training.replay_buffer import ReplayBuffer
from fedslide.client.training.sampling import replay_schedule, schedule
from fedslide.client.training.step import SiteStep
from fedslide.client.training.training_set import TrainingSet
from fedslide.common.exchange.messages import TrainingPlan, UnusableError
from fedslide.common.methods.class_buffer import ClassBuffer
from fedslide.common.methods.protocol import Method, Methods
from fedslide.common.methods.step import RoundState
from fedslide.common.networks.descent import Descent
from fedslide.common.networks.pace import threads_for
from fedslide.common.networks.sampling import regions_per_bag
from fedslide.common.networks.schedule import learning_rate
from fedslide.common.networks.table import build_network
from fedslide.common.runtime.seeds import derive_seed
from fedslide.common.sums.weight_change import WeightChange


class Trainer:
    def __init__(
        self, registry: BatchRegistry, replay: ReplayBuffer, methods: Methods, cache: Cache, device: torch.device
    ) -> None:
        self._registry, self._replay, self._methods, self._cache, self.device = registry, replay, methods, cache, device
        self._trained_on: list[Cell] = []

    def train(self, wanted: WeightChange) -> tuple[Tensor, list[Cell]]:
        """The change to the weights, and the patients that it depends on."""
        data = self._cache.fetch(self, self.load_training_set)
        plan, weights = data.plan, wanted.weights
        if plan.stage != wanted.stage:
            raise LookupError(f"this site has the plan of stage {plan.stage}, not {wanted.stage}")
        if weights.dtype != torch.float32 or weights.shape != (sum(p.numel() for p in data.learner.parameters()),):
            raise UnusableError("The coordinator's round is unusable: its weights do not fit the network.")
        self._registry.note(round=wanted.round)
        if not self._trained_on:  # A withdrawal has emptied the buffer that it was to rehearse.
            return torch.zeros_like(weights), []
        seed = derive_seed(plan.seed, self._registry.profile.name, wanted.stage, wanted.round)
        return train_round(data, self._methods[plan.method], weights, wanted.round, seed), self._trained_on

    def forget(self) -> None:
        self._cache.forget(self)

    def load_training_set(self) -> TrainingSet:
        registry, store = self._registry, self._registry.store
        plan = store.require(TrainingPlan)
        batches = [registry.open_batch(number) for number in plan.batches]
        sealed = [registry.batch(seal.batch) for seal in store.all(Seal) if seal.buffered]
        self._trained_on = [cell for batch in (*batches, *sealed) for cell in batch.cells()]
        untrained = build_network(plan.architecture, len(plan.classes))
        lesson = self._replay.lesson(batches, untrained, plan.classes, plan.settings, plan.seed)
        kept = self._replay.kept(self.device, self._methods[plan.method].buffer.keep_early(lesson) if batches else None)
        slides = [slide for batch in batches for slide in batch.training]
        return TrainingSet(
            registry.profile, plan, slides, store.all(ClassBuffer), self._replay.loader, kept, self.device
        )


def train_round(data: TrainingSet, method: Method, weights: Tensor, round_number: int, seed: int) -> Tensor:
    settings, learner, rng = data.plan.settings, data.learner, np.random.default_rng(seed)
    received = weights.to(data.device)
    learner.load_vector(vector := received.clone())
    regions, generator = (
        regions_per_bag(data.typical_regions, settings, data.plan.architecture),
        torch.Generator(data.device),
    )
    state = RoundState(received, vector, list(learner.parameters()), regions, rng, generator.manual_seed(seed))
    chosen = schedule(len(data.slides), data.plan.sites, settings, rng)
    replays = replay_schedule(
        data.replay_sources, data.replay_shares, len(chosen), settings.replays_per_step, data.min_patients, rng
    )
    steps = (SiteStep(data, state, *drawn) for drawn in zip(chosen, replays, strict=True))
    with threads_for(data.plan.architecture):
        Descent(learning_rate(round_number, settings), settings.weight_decay).follow(vector, steps, method.gradient)
    return (vector - received).cpu()
