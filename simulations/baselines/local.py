"""What a hospital gets without joining: `fedslide` on its own slides."""

from fedslide.common.methods.fedslide import FedSlide


class Local(FedSlide):
    defaults = FedSlide.defaults.replace(min_steps=4)
