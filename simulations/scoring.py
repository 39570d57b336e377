"""Scoring each release on the test slides, and the lifelong metrics over all the releases."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from fedslide.client.cohorts.cache import Cache
from fedslide.client.cohorts.slide import Slide
from fedslide.common import metrics
from fedslide.common.classifier import Classifier
from fedslide.common.fusion import Fusion, HeadScores
from fedslide.common.inference import Scorer
from fedslide.common.metrics import Floats
from fedslide.common.model import Model, Network
from fedslide.common.tasks.task import ClassName, Task
from fedslide.simulations.results import Metrics

FUSED, HIT_HEAD, CLOSED_FORM, NEAREST_MEAN = "fused", "hit", "closed_form", "nearest_mean"
NEVER = -1e30
"""The log-probability of a class that the model does not have."""


@dataclass(frozen=True)
class Snapshot:
    """One head's log-probabilities on the test slides after one stage, over all the scenario's classes."""

    known: Floats
    with_initial_rows: Floats | None = None
    """HIT's logits when the classes yet to come are given their seeded initial rows, for forward transfer."""
    verdicts: metrics.Labels | None = None


def joined(parts: Sequence[tuple[Sequence[int], Mapping[str, Snapshot]]], slides: int) -> dict[str, Snapshot]:
    """The snapshots of models that each answer for some rows. A row that none answers for has no class."""
    found = {}
    for head, first in parts[0][1].items():
        known = np.full((slides, first.known.shape[1]), NEVER)
        verdicts = np.full(slides, "unfamiliar")
        for rows, snapshots in parts:
            known[rows], verdicts[rows] = snapshots[head].known, snapshots[FUSED].verdicts
        found[head] = Snapshot(known, verdicts=verdicts if head == FUSED else None)
    return found


class Examiner:
    def __init__(
        self, slides: Sequence[Slide], tasks: Sequence[Task], seed: int, cache: Cache, device: torch.device
    ) -> None:
        self.slides, self._seed, self._cache, self._device = slides, seed, cache, device
        self.classes = [ClassName(task.name, label) for task in tasks for label in task.classes]
        tested = {slide.task for slide in slides}
        self.tasks = [task.name for task in tasks if task.name in tested]
        self.truth = np.array([self.classes.index(slide.class_name) for slide in slides])
        slide_tasks, class_tasks = np.array([s.task for s in slides]), np.array([name.task for name in self.classes])
        self._same_task = slide_tasks[:, None] == class_tasks
        self._of_task = [slide_tasks == task for task in self.tasks]

    def examine(self, model: Model) -> dict[str, Snapshot]:
        unseen = [name for name in self.classes if name not in model.classes]
        scorer = Scorer(model, self._device)
        if scorer.network:
            scorer.network.grow(unseen, self._seed)
        scores = scorer(self._cache.bag(slide.path) for slide in self.slides)
        hit = None if scores.hit is None else scores.hit[:, : len(model.classes)]
        initial = None if scores.hit is None else self._spread(scores.hit, [*model.classes, *unseen])

        def snapshot(fusion: Fusion, heads: HeadScores) -> Snapshot:
            known = self._spread(fusion.log_probabilities(heads), model.classes)
            return Snapshot(known, None if heads.hit is None else initial)

        fused = snapshot(model.fusion, HeadScores(hit, scores.closed_form))
        far = [None] * len(self.slides) if scores.distances is None else scores.distances.amin(1).tolist()
        verdicts = np.array(list(map(model.thresholds.verdict, np.exp(fused.known.max(1)), far)))
        found = {FUSED: replace(fused, verdicts=verdicts)}
        if hit is not None:
            found[HIT_HEAD if model.network and model.network.architecture.kind == "hit" else NEAREST_MEAN] = snapshot(
                Fusion(), HeadScores(hit, None)
            )
        if scores.closed_form is not None:
            found[CLOSED_FORM] = snapshot(Fusion(), HeadScores(None, scores.closed_form))
        return found

    def untrained(self, model: Model, network: Classifier) -> Floats:
        """The logits of the federation's network before any training."""
        blank = model.replace(classes=(), network=Network.of(network), closed_form=None, shapes=())
        scorer = Scorer(blank, self._device)
        assert scorer.network is not None
        scorer.network.grow(self.classes, self._seed)
        logits = scorer(self._cache.bag(slide.path) for slide in self.slides).hit
        assert logits is not None
        return self._spread(logits, self.classes)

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
        """For each task, each class against the task's others, on the probabilities within the task."""
        within = torch.from_numpy(np.where(self._same_task, scores, 2 * NEVER)).log_softmax(1).numpy()
        return [
            [metrics.auc(within[rows, label], self.truth[rows] == label) for label in np.unique(self.truth[rows])]
            for rows in self._of_task
        ]

    def summarise(self, history: Sequence[Snapshot], arrivals: Mapping[str, int], untrained: Floats | None) -> Metrics:
        """Every metric of one head. `arrivals` gives the first stage of each task; one that never came counts last."""
        final = history[-1].known
        arrival = np.array([arrivals.get(task, len(history) - 1) for task in self.tasks])
        aucs = [self._class_aucs(snapshot.known) for snapshot in history]
        task_aucs = np.array([[metrics.mean_of(task) for task in stage] for stage in aucs], dtype=float)
        found: Metrics = {
            "acc": metrics.accuracy(self._predicted(final, False), self.truth),
            "bacc": metrics.balanced_accuracy(self._predicted(final, False), self.truth),
            "masked_acc": metrics.accuracy(self._predicted(final, True), self.truth),
            "auc": metrics.mean_of([value for task in aucs[-1] for value in task]),
            "mean_auc": metrics.running_mean(task_aucs, arrival),
        }
        if (verdicts := history[-1].verdicts) is not None:
            found |= metrics.abstention_measures(
                np.exp(final.max(1)), self._predicted(final, False) == self.truth, verdicts
            )
        # The paper's transfer metrics are on masked accuracy.
        for masked, running, suffix in ((True, "mean_masked_acc", ""), (False, "macc", "_class_il")):
            table = np.array([self.task_accuracies(snapshot.known, masked) for snapshot in history])
            found[running] = metrics.running_mean(table, arrival)
            found[f"bwt{suffix}"] = metrics.backward_transfer(table, arrival)
            found[f"fgt{suffix}"] = metrics.forgetting(table, arrival)
            found[f"fwt{suffix}"] = None
            ahead = [s.with_initial_rows for s in history if s.with_initial_rows is not None]
            if untrained is not None and len(ahead) == len(history):
                table = np.array([self.task_accuracies(scores, masked) for scores in ahead])
                found[f"fwt{suffix}"] = metrics.forward_transfer(
                    table, arrival, self.task_accuracies(untrained, masked)
                )
        return found
