"""MI-SimpleShot: mean pooling, and the nearest class mean. Nothing is trained."""

from fedslide.common.methods.protocol import Method


class SimpleShot(Method):
    network = "pooling"
    trains_network = False
