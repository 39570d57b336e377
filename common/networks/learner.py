"""All that is trained and averaged: the network, and OVLA's alignment network beside it."""

from typing import Self

import torch
from torch import Tensor, nn

from fedslide.common.networks.classifier import Architecture
from fedslide.common.networks.table import build_network
from fedslide.common.runtime.seeds import derive_seed


class Learner(nn.Module):
    def __init__(self, architecture: Architecture, classes: int, text_width: int) -> None:
        super().__init__()
        width = architecture.width
        self.network = build_network(architecture, classes)
        layers = (nn.Linear(width, width), nn.GELU(), nn.Linear(width, text_width)) if text_width else ()
        self.aligner = nn.Sequential(*layers)

    @classmethod
    def seeded(cls, architecture: Architecture, text_width: int, seed: int) -> Self:
        """The untrained learner of a federation, with no classes yet."""
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(derive_seed(seed, "network"))
            return cls(architecture, 0, text_width)

    def to_vector(self) -> Tensor:
        """The parameters as one array, because Flower's cost grows with the number of arrays."""
        return nn.utils.parameters_to_vector(self.parameters()).detach()

    def load_vector(self, vector: Tensor) -> None:
        """Make the parameters views of `vector`."""
        if vector.shape != (sum(parameter.numel() for parameter in self.parameters()),):
            raise ValueError(f"weights of shape {tuple(vector.shape)} do not fit the network")
        nn.utils.vector_to_parameters(vector, self.parameters())
