"""The kinds of network, and a network's weights as a record."""

from typing import Self

from torch import Tensor

from fedslide.common.encoders.feature_spec import FeatureSpec
from fedslide.common.networks.classifier import Architecture, Classifier
from fedslide.common.networks.hit import HIT
from fedslide.common.networks.projector import MeanPooling, Projector
from fedslide.common.runtime.errors import installed
from fedslide.common.storage.tensor_records import TensorRecord

NETWORKS: dict[str, type[Classifier]] = {"hit": HIT, "projector": Projector, "pooling": MeanPooling}


def class_of(kind: str) -> type[Classifier]:
    return installed(NETWORKS, kind, "network")


def architecture_for(kind: str, spec: FeatureSpec, width: int | None = None) -> Architecture:
    width, patches = class_of(kind).sizes(spec, width)
    return Architecture(kind=kind, features=spec.width, patches=patches, width=width)


def build_network(architecture: Architecture, classes: int) -> Classifier:
    return class_of(architecture.kind)(architecture, classes)


class Network(TensorRecord):
    architecture: Architecture
    weights: dict[str, Tensor]

    @classmethod
    def of(cls, network: Classifier) -> Self:
        weights = {name: value.to("cpu", copy=True) for name, value in network.state_dict().items()}
        return cls(architecture=network.architecture, weights=weights)

    def build(self) -> Classifier:
        network = build_network(self.architecture, len(self.weights["head_bias"]))
        network.load_state_dict(self.weights)
        return network
