"""Asking the sites how a candidate does, and fitting its fusion and thresholds to what they say."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from fedslide.common.model import Model
from fedslide.common.release.calibration import TEMPERATURES, added_up, fit_fusion, fit_thresholds, ways_to_share
from fedslide.common.release.familiarity import TaskShape
from fedslide.common.release.fusion import Fusion
from fedslide.common.sums.batches import BatchName
from fedslide.common.sums.protocol import Subtotal, Sum
from fedslide.common.sums.references import Distances, Embeddings
from fedslide.common.sums.validation import FusionScores, Histograms
from fedslide.server.history.records import TaskScore, UsualDistance
from fedslide.server.stages.collect import Collector
from fedslide.server.stages.plan import StagePlan
from fedslide.server.stages.release_gate import regressions


class Calibrated(NamedTuple):
    model: Model
    scores: dict[str, TaskScore | None]
    regressions: list[str]
    references: dict[BatchName, Tensor]
    usual_distances: dict[BatchName, float]


def calibrate(collector: Collector, candidate: Model) -> Calibrated:
    plan, usual = collector.plan, candidate.fusion
    # Both serve stand-ins and familiarity, which only cohort statistics give.
    sums: list[Sum] = [Distances()] if candidate.shapes else []
    sums += [Embeddings(width=candidate.network.architecture.width)] if sums and candidate.network else []
    references: dict[BatchName, Tensor] = {}
    distances = {}
    for name, of_sums in collector.of_each_batch(sums, plan.to_assess() if sums else (), candidate).items():
        distance, *embeddings = (torch.stack([each.total / each.patients for each in own]) for own in of_sums)
        distances[name] = float(distance)
        if embeddings:
            references[name] = embeddings[0]

    grid = FusionScores(shares=torch.tensor(ways_to_share(usual)), temperatures=torch.tensor(TEMPERATURES))
    (scores,) = collector.collect([grid], sites=plan.stage.sites, candidate=candidate)
    fusion, calibrated = fit_fusion(scores, usual)
    shapes = tuple(with_usual_distance(shape, plan, distances) for shape in candidate.shapes)
    model = candidate.replace(fusion=fusion, calibrated=calibrated, shapes=shapes)
    (tallies,) = collector.collect([Histograms()], sites=plan.stage.sites, candidate=model, against=plan.gated_against)
    return Calibrated(
        model.replace(thresholds=fit_thresholds(tallies, plan.settings, bool(shapes))),
        {task.name: task_score(scores, task.name, fusion, usual) for task in model.tasks},
        regressions(tallies),
        references,
        distances,
    )


def task_score(scores: Sequence[Subtotal], task: str, fusion: Fusion, usual: Fusion) -> TaskScore | None:
    if not (own := [score for score in scores if score.task == task]):
        return None
    patients = sum(score.patients for score in own)
    right = added_up(own)[2, ways_to_share(usual).index(fusion.shares), TEMPERATURES.index(fusion.temperature)]
    return TaskScore(patients=patients, accuracy=float(right) / patients)


def with_usual_distance(
    shape: TaskShape, plan: StagePlan, new: Mapping[BatchName, float], total: float = 0, patients: float = 0
) -> TaskShape:
    """Real slides lie nearer than Gaussians expect, by an amount that differs from task to task.

    `total` and `patients` are those of the stages under noise.
    """
    for batch in (batch for batch in plan.batches if batch.offer.task == shape.task):
        stored = plan.store.get(UsualDistance, str(batch.name))
        if (distance := stored.value if stored and stored.release in plan.lineage else new.get(batch.name)) is not None:
            total, patients = total + batch.patients * distance, patients + batch.patients
    return shape.replace(usual=shape.usual + total / max(patients, 1))
