"""One method on one fold: a federation lives through the scenario, and each release is scored."""

import time
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch

from fedslide.client.cohorts.cache import Cache
from fedslide.client.cohorts.slide import Slide
from fedslide.common.errors import InputError
from fedslide.common.feature_spec import FeatureSpec
from fedslide.common.learner import Learner
from fedslide.common.model import Model
from fedslide.common.tasks.task import Task
from fedslide.server.state import Federation
from fedslide.simulations.federation import LocalFederation
from fedslide.simulations.results import FoldResult, Prediction, WithheldClass
from fedslide.simulations.scoring import FUSED, HIT_HEAD, Examiner, Snapshot


@dataclass(frozen=True)
class Trial:
    federation: Federation
    fold: int
    tasks: list[Task]
    spec: FeatureSpec
    steps: list[list[Slide]]
    """The slides that reach the sites at each step of time."""
    test: list[Slide]
    min_patients: int
    device: torch.device


@dataclass(frozen=True)
class Outcome:
    result: FoldResult
    predictions: list[Prediction]
    model: bytes


def run_trial(trial: Trial, advance: Callable[[float], None]) -> Outcome:
    """`advance` is told each fraction of the trial as it is done."""
    started, seed, cache = time.perf_counter(), trial.federation.seed, Cache()
    federation = LocalFederation(trial.federation, trial.tasks, trial.min_patients, trial.device, cache)
    examiner = Examiner(trial.test, trial.tasks, seed, cache, trial.device)
    per_round = 1 / len(trial.steps) / (trial.federation.settings.rounds + 1)
    model: Model | None = None
    history: list[dict[str, Snapshot]] = []
    arrivals: dict[str, int] = {}
    for slides in trial.steps:
        rounds: list[int] = []

        def on_round(number: int, rounds: list[int] = rounds) -> None:
            rounds.append(number)
            advance(per_round)

        federation.add(slides, trial.spec)
        model = federation.settle(on_round)
        if model and model.release > len(history):
            arrivals = {task.name: len(history) for task in model.tasks} | arrivals
            history.append(examiner.examine(model))
        advance(1 / len(trial.steps) - len(rounds) * per_round)
    if model is None:
        raise InputError(
            f"In fold {trial.fold} no site has {trial.min_patients} training patients of any class, so nothing may "
            "leave a site. Add patients, use --pooled, or lower min_patients in a scenario file."
        )

    untrained = None
    if model.network and HIT_HEAD in history[0] and len(history) > 1:
        untrained = examiner.untrained(model, Learner.seeded(model.network.architecture, 0, seed).network)
    heads = {head: examiner.summarise([stage[head] for stage in history], arrivals, untrained) for head in history[0]}
    by_stage = []
    for stage, snapshots in enumerate(history):
        accuracies = zip(examiner.tasks, examiner.task_accuracies(snapshots[FUSED].known, False).tolist(), strict=True)
        by_stage.append({task: value for task, value in accuracies if arrivals.get(task, len(history) - 1) <= stage})
    result = FoldResult(
        fold=trial.fold,
        metrics=heads.pop(FUSED),
        heads=heads,
        accuracy_by_stage=tuple(by_stage),
        fusion=model.fusion,
        calibrated=model.calibrated,
        withheld=tuple(
            WithheldClass(site=site, **entry._asdict())
            for site, ledger in sorted(federation.ledgers.items())
            for entry in ledger.withheld()
        ),
        seconds=time.perf_counter() - started,
        bytes_from_sites=federation.grid.bytes_from_sites,
        bytes_to_sites=federation.grid.bytes_to_sites,
    )
    predictions = []
    for slide, row in zip(trial.test, history[-1][FUSED].known, strict=True):
        answer, probability = examiner.classes[int(row.argmax())], round(float(np.exp(row.max())), 6)
        predictions.append(Prediction(slide.slide_id, slide.task, slide.label, answer.task, answer.label, probability))
    return Outcome(result, predictions, model.to_bytes())
