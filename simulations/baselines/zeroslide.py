"""ZeroSlide (Bui et al., 2025): the class whose text prototype is most like the slide. Nothing is trained."""

from fedslide.common.methods.protocol import Method


class ZeroSlide(Method):
    network = "pooling"
    trains_network = False
    uses_text = True
