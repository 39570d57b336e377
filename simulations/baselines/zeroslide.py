"""ZeroSlide (Bui et al., 2025): the class whose text prototype is most like the slide. Nothing is trained."""

from fedslide.common.heads.network import NearestPrototypeHead
from fedslide.common.methods.protocol import Method
from fedslide.common.methods.supplies import TEXT_PROTOTYPES


class ZeroSlide(Method):
    network = "pooling"
    heads = (NearestPrototypeHead,)
    supplies = (TEXT_PROTOTYPES,)
