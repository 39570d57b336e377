"""Asking, under noise, how a candidate does, and fitting its fusion and thresholds to that."""

from typing import NamedTuple

import torch

from fedslide.common.model import Model, Network
from fedslide.common.release.calibration import PATIENTS_TO_CALIBRATE
from fedslide.common.release.familiarity import TaskShape
from fedslide.common.release.fusion import Fusion
from fedslide.common.release.noised_calibration import fit_noised_thresholds, limit_of_familiarity, patients_in, stepped
from fedslide.common.sums.checks import FusionSlopes, Sureness, Verdicts
from fedslide.common.sums.protocol import Total
from fedslide.common.sums.references import Embeddings, TaskDistances, TaskSpreads
from fedslide.common.sums.statistics import counts_of, labels_of
from fedslide.server.history.records import TaskScore, Vouched
from fedslide.server.history.tensors import NoisedSums
from fedslide.server.stages.calibrate import with_usual_distance
from fedslide.server.stages.noised.fit import DISTANCES_SHARE, REFERENCES_SHARE, SPREADS_SHARE, NoisedStageFitting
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
    shapes = _shapes(candidate, fitting, sums)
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
    spreads = [
        (each.spread, int(counts_of(each.statistics).sum())) for each in (*fitting.earlier_sums, sums) if each.spread
    ]
    thresholds = fit_noised_thresholds(sureness, plan.settings.stated_accuracy).replace(
        greatest_distance=limit_of_familiarity(spreads, plan.settings.unfamiliar_share)
    )
    model = model.replace(thresholds=thresholds, calibrated=patients_in(sureness) >= PATIENTS_TO_CALIBRATE)
    return Calibrated(model, scores, worse, sums)


def _assessed(fitting: NoisedStageFitting, candidate: Model) -> NoisedSums:
    """With the stage's own patients' distances from their tasks, and their PPGD references."""
    sums, total = fitting.own_sums, fitting.totals.total
    tasks = tuple(batch.task for batch in sums.statistics)
    far = total(TaskDistances(tasks=tasks), DISTANCES_SHARE, 0, candidate)
    rough = far.values[:, 1] / far.values[:, 0].clamp_min(6 * far.noise)
    shapes = _shapes(candidate, fitting, sums.replace(usual_distances=tuple(rough.tolist())))
    spreads = total(TaskSpreads(tasks=tasks), SPREADS_SHARE, 0, candidate.replace(shapes=shapes))
    moved = {ours.task: ours.usual - theirs.usual for ours, theirs in zip(shapes, candidate.shapes, strict=True)}
    patients = torch.tensor([float(sum(batch.patients)) for batch in sums.statistics])
    usual = torch.tensor([moved[task] for task in tasks]) + spreads.values[:, 0] / patients.clamp_min(6 * spreads.noise)
    spread = Total(values=spreads.values[:, 1].sum(), noise=spreads.noise * len(tasks) ** 0.5)
    sums = sums.replace(usual_distances=tuple(usual.tolist()), spread=spread)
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


def _shapes(candidate: Model, fitting: NoisedStageFitting, own: NoisedSums) -> tuple[TaskShape, ...]:
    return tuple(_with_usual_distance(shape, fitting, own) for shape in candidate.shapes)


def _with_usual_distance(shape: TaskShape, fitting: NoisedStageFitting, own: NoisedSums) -> TaskShape:
    found = [
        (sum(batch.patients), distance)
        for sums in (*fitting.earlier_sums, own)
        for batch, distance in zip(sums.statistics, sums.usual_distances, strict=True)
        if batch.task == shape.task
    ]
    total, patients = sum(count * distance for count, distance in found), sum(count for count, _ in found)
    return with_usual_distance(shape, fitting.totals.plan, {}, total, patients)
