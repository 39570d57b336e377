"""The heads that are a network and its last layer: trained in rounds, or set to class means or text prototypes."""

from collections.abc import Iterable
from functools import cached_property
from typing import Self

import torch
from torch import Tensor
from torch.nn.functional import linear, normalize

from fedslide.common.bags import Bag, Stack, parts_of
from fedslide.common.heads.fine_tuning import fine_tuned, refitted_layer
from fedslide.common.heads.protocol import Fitting, Head, Shots
from fedslide.common.networks.classifier import Classifier, Pass
from fedslide.common.networks.inference import run_network
from fedslide.common.networks.losses import TEMPERATURE
from fedslide.common.networks.pace import threads_for
from fedslide.common.networks.table import Network, build_network, class_of
from fedslide.common.runtime.devices import sent

LEAST_TUNED_SHARE = 0.35
LAST_LAYER = ("head_weight", "head_bias")


class NetworkHead(Network, Head):
    kind, usual_share, budget_share = "network", 0.2, 0.02

    @classmethod
    def fit(cls, stage: Fitting) -> Self:
        return cls(**dict(stage.train()))

    @property
    def name(self) -> str:
        return "nearest_mean" if self._built.needs_only_the_mean else self.architecture.kind

    @cached_property
    def _built(self) -> Classifier:
        return self.build().to(self.weights["head_bias"].device).requires_grad_(False)

    def describe(self, bags: Iterable[Bag]) -> Tensor:
        return run_network(self._built, bags).slides

    def scores(self, descriptors: Tensor) -> Tensor:
        return linear(descriptors, *(self.weights[name].cpu() for name in LAST_LAYER))

    def relevance(self, bag: Bag, descriptor: Tensor, slopes: Tensor) -> Tensor:
        """A long bag goes in random parts, which bounds the memory of the backward pass."""
        device, found = self._built.head_weight.device, []
        bag, slopes = bag.to(device), sent(slopes, device)
        order = torch.randperm(len(bag), generator=torch.Generator().manual_seed(0))
        with threads_for(self.architecture):
            for rows in order.tensor_split(parts_of(len(bag))):
                emphasis = torch.ones(1, len(rows), device=device, requires_grad=True)
                logits = self._built(Stack.of([bag.select(rows)], device), Pass(emphasis=emphasis)).logits[0]
                (slope,) = torch.autograd.grad(logits @ slopes, emphasis)
                found.append(slope[0] * (len(rows) / len(bag)))
        return torch.cat(found).cpu()[order.argsort()]

    def fits(self, classes: int, features: int) -> bool:
        with torch.device("meta"):
            expected = build_network(self.architecture, classes).state_dict()
        ours, theirs = ({name: (v.shape, v.dtype) for name, v in each.items()} for each in (self.weights, expected))
        return (
            ours == theirs and self.architecture.features == features and len(self.architecture.centre) in (0, features)
        )

    def adapted(self, shots: Shots) -> tuple[Self, float]:
        weight, bias = (shots.extended(self.weights[name]) for name in LAST_LAYER)
        layer = {"head_weight": refitted_layer(weight, bias, shots), "head_bias": bias}
        head = self.replace(weights=self.weights | layer)
        # Training the whole network would make it forget any class that has no slides here.
        if len(shots.labels) < len(bias) or class_of(self.architecture.kind).needs_only_the_mean:
            return head, 0
        return head.replace(weights=fine_tuned(head, shots).weights), LEAST_TUNED_SHARE

    @classmethod
    def untrained(cls, stage: Fitting) -> Self:
        return cls.of(build_network(stage.architecture(), len(stage.classes)))

    def nearest(self, directions: Tensor) -> Self:
        """SCDA eq. 2: the class whose direction is most like the slide embedding wins."""
        layer = {"head_weight": normalize(directions) / TEMPERATURE, "head_bias": torch.zeros(len(directions))}
        return self.replace(weights=self.weights | layer)


class NearestMeanHead(NetworkHead):
    budget_share = 0

    @classmethod
    def fit(cls, stage: Fitting) -> Self:
        """A network that has weights of its own is trained first."""
        head = cls.untrained(stage)
        head = head if head.weights.keys() == set(LAST_LAYER) else super().fit(stage)
        return head.nearest(stage.class_embeddings(head))


class NearestPrototypeHead(NetworkHead):
    @classmethod
    def fit(cls, stage: Fitting) -> Self:
        return cls.untrained(stage).nearest(stage.prototypes()[: len(stage.classes)])
