"""The settings of training. Each method has its own defaults, and docs/simulating.md explains each setting."""

from collections.abc import Mapping
from typing import Self

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt

from fedslide.common.runtime import limits
from fedslide.common.storage.records import Record


class Settings(Record):
    width: int | None = Field(default=None, gt=0, le=limits.FEATURE_WIDTH, multiple_of=2)
    rounds: PositiveInt = 14
    local_epochs: PositiveInt = 1
    min_steps: PositiveInt = 16
    bags_per_step: PositiveInt = 16
    region_share: float = Field(default=0.35, gt=0, le=1)
    min_regions: PositiveInt = 12
    max_regions: PositiveInt = 256
    learning_rate: PositiveFloat = 2e-3
    weight_decay: NonNegativeFloat = 0.3
    slide_noise: NonNegativeFloat = 0.3
    patch_gradient_share: float = Field(default=0.1, gt=0, le=1)

    # ADaFGrad's alpha, beta, gamma and tau, and its larger buffer.
    prototype_weight: NonNegativeFloat = 0.01
    self_similarity_weight: NonNegativeFloat = 0.001
    replay_weight: NonNegativeFloat = 0.2
    ppgd_weight: NonNegativeFloat = 0.1
    buffer_regions: NonNegativeInt = 6600
    replays_per_step: PositiveInt = 16
    replay_balance: float = Field(default=0, ge=0, le=1)
    stand_in_weight: NonNegativeFloat = 0.8
    stand_ins_per_step: PositiveInt = 8
    stand_in_references: bool = True
    contrastive_weight: NonNegativeFloat = 0.1
    prior_strength: NonNegativeFloat = 0.25
    rehearsal_share: float = Field(default=2 / 3, gt=0, lt=1)
    bags_per_centre: PositiveInt = 4

    shrinkage: NonNegativeFloat = 0.1
    site_scatter_weight: NonNegativeFloat = 8
    new_site_allowance: float = Field(default=0.2, ge=0, lt=0.5)  # A half would swallow the nearest class.

    stated_accuracy: float = Field(default=0.95, gt=0, le=1)
    unfamiliar_share: float = Field(default=0.03, gt=0, lt=1)

    # The baselines' own.
    buffer_slides: PositiveInt = 30
    penalty_weight: NonNegativeFloat = 1
    distillation_weight: NonNegativeFloat = 0.2
    cross_scale_weight: NonNegativeFloat = 1e-5

    def changed(self, changes: Mapping[str, object], source: object) -> Self:
        return self.from_user({**self.model_dump(), **changes}, source)
