"""The methods that a real federation can use. The simulator adds its baselines to these."""

from fedslide.common.methods.adafgrad import ADaFGrad
from fedslide.common.methods.fedslide import FedSlide
from fedslide.common.methods.protocol import Methods
from fedslide.common.methods.scda import SCDA
from fedslide.common.methods.simpleshot import SimpleShot
from fedslide.common.methods.statistics import Statistics

METHODS: Methods = {
    "fedslide": FedSlide(),
    "adafgrad": ADaFGrad(),
    "statistics": Statistics(),
    "scda": SCDA(),
    "simpleshot": SimpleShot(),
}
