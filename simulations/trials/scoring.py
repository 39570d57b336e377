"""Scoring each release on the test slides, and the lifelong metrics over all the releases."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from fedslide.client.cohorts.cache import Cache
from fedslide.client.cohorts.loader import BagLoader
from fedslide.client.cohorts.slide import Slide
from fedslide.common.model import Model, Network
from fedslide.common.networks.classifier import Classifier
from fedslide.common.networks.inference import run_network
from fedslide.common.questions import scores as metrics
from fedslide.common.questions.scores import NEVER, Floats
from fedslide.common.questions.table import SUBTYPE
from fedslide.common.release.scorer import Scorer
from fedslide.common.tasks.task import ClassName, Task
from fedslide.simulations.results import Metrics
from fedslide.simulations.trials import lifelong

FUSED = "fused"


@dataclass(frozen=True)
class Snapshot:
    """One head's log-probabilities on the test slides after one stage, over all the scenario's classes."""

    known: Floats
    with_initial_rows: Floats | None = None
    """The network's logits when the classes yet to come are given their seeded initial rows, for forward transfer."""


def joined(parts: Sequence[tuple[Sequence[int], Mapping[str, Snapshot]]], slides: int) -> dict[str, Snapshot]:
    """The snapshots of models that each answer for some rows. A row that none answers for has no class."""
    found = {}
    for head, first in parts[0][1].items():
        known = np.full((slides, first.known.shape[1]), NEVER)
        for rows, snapshots in parts:
            known[rows] = snapshots[head].known
        found[head] = Snapshot(known)
    return found


class Examiner:
    def __init__(
        self, slides: Sequence[Slide], tasks: Sequence[Task], seed: int, cache: Cache, device: torch.device
    ) -> None:
        self.slides, self._seed, self._loader, self._device = slides, seed, BagLoader(cache), device
        self.classes = [ClassName(task.name, label) for task in tasks for label in task.classes]
        tested = {slide.task for slide in slides}
        self.tasks = [task.name for task in tasks if task.name in tested]
        self.truth = np.array([self.classes.index(slide.class_name) for slide in slides])
        slide_tasks, class_tasks = np.array([s.task for s in slides]), np.array([name.task for name in self.classes])
        self._same_task = slide_tasks[:, None] == class_tasks
        self._of_task = [slide_tasks == task for task in self.tasks]

    def examine(self, model: Model) -> dict[str, Snapshot]:
        answers = self._loader.answers(Scorer(model, self._device), self.slides)
        scores, initial = answers.scores(), None
        if model.network:
            unseen, grown = [name for name in self.classes if name not in model.classes], model.network.build()
            grown.grow(unseen, self._seed)
            initial = self._spread(grown.logits(answers.embeddings(unit=False)).detach(), [*model.classes, *unseen])
        found = {FUSED: Snapshot(self._spread(model.fusion.log_probabilities(scores), model.classes), initial)}
        for head, own in zip(model.heads, scores, strict=True):
            known = self._spread(own.log_softmax(1), model.classes)
            found[head.name] = Snapshot(known, initial if isinstance(head, Network) else None)
        return found

    def verdicts(self, model: Model, fused: Snapshot) -> metrics.Labels:
        far = self._loader.answers(Scorer(model, self._device), self.slides).distances().tolist()
        return np.array(list(map(model.thresholds.verdict, np.exp(fused.known.max(1)), far)))

    def abstention(self, fused: Snapshot, verdicts: metrics.Labels) -> Metrics:
        right = self._predicted(fused.known, False) == self.truth
        return metrics.abstention_measures(np.exp(fused.known.max(1)), right, verdicts)

    def embeddings(self, model: Model) -> Tensor:
        return self._loader.answers(Scorer(model, self._device), self.slides).embeddings()

    def untrained(self, network: Classifier) -> Floats:
        """The logits of the federation's network before any training."""
        network.grow(self.classes, self._seed)
        return self._spread(run_network(network.to(self._device), self._loader.bags(self.slides)).logits, self.classes)

    def _spread(self, scores: Tensor, classes: Sequence[ClassName]) -> Floats:
        spread = np.full((len(self.slides), len(self.classes)), NEVER)
        spread[:, [self.classes.index(name) for name in classes]] = scores.numpy()
        return spread

    def _predicted(self, scores: Floats, masked: bool) -> metrics.Integers:
        if masked:
            scores = np.where(self._same_task, scores, NEVER)
        return np.where(scores.max(1) > NEVER, scores.argmax(1), -1)

    def task_accuracies(self, scores: Floats, masked: bool) -> Floats:
        predicted = self._predicted(scores, masked)
        return np.array([metrics.accuracy(predicted[rows], self.truth[rows]) for rows in self._of_task])

    def _class_aucs(self, scores: Floats) -> list[list[float | None]]:
        """For each task, those of its classes that have a rival among the slides."""
        found = SUBTYPE(self.classes).class_aucs(scores, self.truth, np.ones((1, len(self.truth))))
        return [[float(v[0]) for name, v in found.items() if name.task == task and v[0] >= 0] for task in self.tasks]

    def final_scores(self, scores: Floats) -> Metrics:
        return {
            "acc": metrics.accuracy(self._predicted(scores, False), self.truth),
            "bacc": metrics.balanced_accuracy(self._predicted(scores, False), self.truth),
            "masked_acc": metrics.accuracy(self._predicted(scores, True), self.truth),
            "auc": metrics.mean_of([value for task in self._class_aucs(scores) for value in task]),
        }

    def summarise(self, history: Sequence[Snapshot], arrivals: Mapping[str, int], untrained: Floats | None) -> Metrics:
        """Every metric of one head. `arrivals` gives the first stage of each task; one that never came counts last."""
        arrival = np.array([arrivals.get(task, len(history) - 1) for task in self.tasks])
        aucs = [self._class_aucs(snapshot.known) for snapshot in history]
        task_aucs = np.array([[metrics.mean_of(task) for task in stage] for stage in aucs], dtype=float)
        found = self.final_scores(history[-1].known) | {"mean_auc": lifelong.running_mean(task_aucs, arrival)}
        # The paper's transfer metrics are on masked accuracy.
        for masked, running, suffix in ((True, "mean_masked_acc", ""), (False, "macc", "_class_il")):
            table = np.array([self.task_accuracies(snapshot.known, masked) for snapshot in history])
            found[running] = lifelong.running_mean(table, arrival)
            found[f"bwt{suffix}"] = lifelong.backward_transfer(table, arrival)
            found[f"fgt{suffix}"] = lifelong.forgetting(table, arrival)
            found[f"fwt{suffix}"] = None
            ahead = [s.with_initial_rows for s in history if s.with_initial_rows is not None]
            if untrained is not None and len(ahead) == len(history):
                table = np.array([self.task_accuracies(scores, masked) for scores in ahead])
                found[f"fwt{suffix}"] = lifelong.forward_transfer(
                    table, arrival, self.task_accuracies(untrained, masked)
                )
        return found
