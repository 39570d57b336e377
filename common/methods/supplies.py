"""What the coordinator works out for a method's loss, and sends with the plan of a stage's training."""

from collections.abc import Sequence
from typing import Any, Protocol

import torch

from fedslide.common.heads.protocol import Fitting
from fedslide.common.sums.population import Population
from fedslide.common.sums.protocol import AnySum
from fedslide.common.sums.statistics import CohortStatistics


class Supplying(Fitting, Protocol):
    def population(self) -> Population: ...


class Supply:
    def sums(self, stage: Fitting) -> Sequence[AnySum[Any]]:
        """What it needs of each batch."""
        return ()

    def fields(self, stage: Supplying) -> dict[str, Any]:
        """Its part of the `TrainingPlan`."""
        raise NotImplementedError


class _TextPrototypes(Supply):
    def fields(self, stage: Supplying) -> dict[str, Any]:
        return {"prototypes": stage.prototypes()}


class _StandIns(Supply):
    def sums(self, stage: Fitting) -> Sequence[AnySum[Any]]:
        return [CohortStatistics(sketch_matrix=torch.zeros(stage.spec.width, 0))]

    def fields(self, stage: Supplying) -> dict[str, Any]:
        return {"population": stage.population()}


TEXT_PROTOTYPES, STAND_INS = _TextPrototypes(), _StandIns()
