"""The upper bound: one site holds every slide of every task, and trains on them all at once."""

from fedslide.common.settings import Settings
from fedslide.simulations.baselines.finetune import Finetune


class Joint(Finetune):
    defaults = Settings(bags_per_step=32, learning_rate=3e-3, slide_noise=0.3)
    sees_everything = True
