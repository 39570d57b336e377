"""MI-SimpleShot: mean pooling, and the nearest class mean. Nothing is trained."""

from fedslide.common.heads.network import NearestMeanHead
from fedslide.common.methods.protocol import Method


class SimpleShot(Method):
    network = "pooling"
    heads = (NearestMeanHead,)

    def has_bounded_network(self) -> bool:
        return True
