"""Asking, under noise, how a candidate does, and fitting its fusion and thresholds to that."""

from typing import NamedTuple

import torch

from fedslide.common.model import Model, Network
from fedslide.common.release.calibration import PATIENTS_TO_CALIBRATE
from fedslide.common.release.familiarity import TaskShape
from fedslide.common.release.fusion import Fusion
from fedslide.common.release.noised_calibration import fit_noised_thresholds, patients_in, stepped
from fedslide.common.sums.checks import FusionSlopes, Sureness, Verdicts
from fedslide.common.sums.references import Embeddings, TaskDistances
from fedslide.common.sums.statistics import counts_of, labels_of
from fedslide.server.history.records import TaskScore, Vouched
from fedslide.server.history.tensors import NoisedSums
from fedslide.server.stages.calibrate import with_usual_distance
from fedslide.server.stages.noised.fit import DISTANCES_SHARE, REFERENCES_SHARE, NoisedStageFitting
from fedslide.server.stages.release_gate import regression

FUSION_SHARE, SURENESS_SHARE, VERDICTS_SHARE = 0.3, 0.4, 0.3
# A network that has learned mostly from stand-ins deserves less than its usual weight.
NETWORK_DISCOUNT = 0.12


class Calibrated(NamedTuple):
    model: Model
    scores: dict[str, TaskScore | None]
    regressions: list[str]
    sums: NoisedSums


def calibrate(fitting: NoisedStageFitting, candidate: Model) -> Calibrated:
    plan, total, sums = fitting.totals.plan, fitting.totals.total, _assessed(fitting, candidate)
    shapes = tuple(_with_usual_distance(shape, fitting, sums) for shape in candidate.shapes)
    weights = torch.tensor(
        [head.usual_share * (NETWORK_DISCOUNT if isinstance(head, Network) else 1) for head in candidate.heads]
    )
    if (previous := plan.previous) and [h.kind for h in previous.heads] == [h.kind for h in candidate.heads]:
        weights = (weights * torch.tensor(previous.fusion.weights).clamp_min(0.01) ** 3) ** (1 / 4)
    weights = stepped(weights, total(FusionSlopes(weights=weights), FUSION_SHARE, candidate=candidate))
    model = candidate.replace(fusion=Fusion.of(weights.tolist()), shapes=shapes)
    sureness = total(Sureness(), SURENESS_SHARE, candidate=model)

    # Noise may be what held these batches, and the journal would give the same noise again.
    is_vouched = all(plan.store.has(Vouched, str(batch.name)) for batch in plan.stage.batches)
    tasks = tuple(task.name for task in model.tasks)
    gated = {name.task for name in plan.old_classes if plan.gated_against and not is_vouched}
    verdicts = total(Verdicts(tasks=tasks), VERDICTS_SHARE, candidate=model, against=plan.gated_against)
    scores: dict[str, TaskScore | None] = dict.fromkeys(tasks)
    worse = []
    for task, (right, wrong, lost, gained) in zip(tasks, verdicts.values.tolist(), strict=True):
        if (patients := right + wrong) > 6 * verdicts.noise:
            scores[task] = TaskScore(patients=round(patients), accuracy=min(max(right / patients, 0), 1))
            worse += regression(task, lost, gained, patients, verdicts.noise) if task in gated else []
    thresholds = fit_noised_thresholds(sureness, plan.settings.stated_accuracy)
    model = model.replace(thresholds=thresholds, calibrated=patients_in(sureness) >= PATIENTS_TO_CALIBRATE)
    return Calibrated(model, scores, worse, sums)


def _assessed(fitting: NoisedStageFitting, candidate: Model) -> NoisedSums:
    """With the stage's own patients' distances from their tasks, and their PPGD references."""
    sums, total = fitting.own_sums, fitting.totals.total
    far = total(TaskDistances(tasks=tuple(batch.task for batch in sums.statistics)), DISTANCES_SHARE, 0, candidate)
    sums = sums.replace(usual_distances=tuple((far.values[:, 1] / far.values[:, 0].clamp_min(6 * far.noise)).tolist()))
    if not (fitting.checkpoint and candidate.network):
        return sums
    embeddings = total(Embeddings(width=candidate.network.architecture.width), REFERENCES_SHARE, 0, candidate)
    references = []
    for batch in sums.statistics:
        # A reference that is mostly noise would hold the network to nothing real. Zero is none.
        is_clear = counts_of([batch]) > embeddings.noise * embeddings.values.shape[1] ** 0.5
        rows = embeddings.values[labels_of([batch], candidate.classes)]
        references.append(rows * (is_clear / counts_of([batch]))[:, None])
    return sums.replace(references=tuple(references))


def _with_usual_distance(shape: TaskShape, fitting: NoisedStageFitting, own: NoisedSums) -> TaskShape:
    found = [
        (sum(batch.patients), distance)
        for sums in (*fitting.earlier_sums, own)
        for batch, distance in zip(sums.statistics, sums.usual_distances, strict=True)
        if batch.task == shape.task
    ]
    total, patients = sum(count * distance for count, distance in found), sum(count for count, _ in found)
    return with_usual_distance(shape, fitting.totals.plan, {}, total, patients)
