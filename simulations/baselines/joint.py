"""The upper bound: one site holds every slide of every task, and trains on them all at once."""

from fedslide.common.settings import Settings
from fedslide.simulations.baselines.finetune import Finetune


class Joint(Finetune):
    defaults = Settings(rounds=30, bags_per_step=32)
    when_pooled = {}
