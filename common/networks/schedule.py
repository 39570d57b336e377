"""How far a round goes. Sites follow it, and the coordinator holds their updates to it."""

import math

from fedslide.common.settings import Settings


def learning_rate(round_number: int, settings: Settings) -> float:
    """A cosine decay over the stage's rounds, which count from 1."""
    return settings.learning_rate * (1 + math.cos(math.pi * (round_number - 1) / settings.rounds)) / 2


def steps_in_a_round(slides: int, sites: int, settings: Settings) -> int:
    return math.ceil(max(settings.min_steps / sites, settings.local_epochs * slides / settings.bags_per_step))
