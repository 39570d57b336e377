"""Every method that the simulator knows."""

from fedslide.common.methods.protocol import Methods
from fedslide.common.methods.table import METHODS
from fedslide.simulations.baselines.finetune import Finetune
from fedslide.simulations.baselines.joint import Joint

ALL_METHODS: Methods = {**METHODS, "joint": Joint(), "finetune": Finetune()}
