"""Every method that the simulator knows."""

from fedslide.common.methods.protocol import Methods
from fedslide.common.methods.table import METHODS
from fedslide.simulations.baselines.agem import AGEM
from fedslide.simulations.baselines.conslide import ConSlide
from fedslide.simulations.baselines.derpp import DERPlusPlus
from fedslide.simulations.baselines.er_ace import ERACE
from fedslide.simulations.baselines.ewc import EWC
from fedslide.simulations.baselines.fedprox import FedProx
from fedslide.simulations.baselines.finetune import Finetune
from fedslide.simulations.baselines.gdumb import GDumb
from fedslide.simulations.baselines.joint import Joint
from fedslide.simulations.baselines.local import Local
from fedslide.simulations.baselines.zeroslide import ZeroSlide

ALL_METHODS: Methods = {
    **METHODS,
    "joint": Joint(),
    "finetune": Finetune(),
    "ewc": EWC(),
    "gdumb": GDumb(),
    "er-ace": ERACE(),
    "agem": AGEM(),
    "derpp": DERPlusPlus(),
    "conslide": ConSlide(),
    "zeroslide": ZeroSlide(),
    "fedprox": FedProx(),
    "local": Local(),
}
