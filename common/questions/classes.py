"""The class question: which of several options? A slide's subtype is one."""

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np

from fedslide.common.questions.protocol import Question
from fedslide.common.questions.scores import NEVER, Floats, Integers, accuracies, aucs, balanced_accuracies
from fedslide.common.tasks.task import ClassName, Task, plain

if TYPE_CHECKING:
    from torch import Tensor

GREATEST_LOSS = -math.log(1e-3)
"""So that one mislabelled patient cannot rule a sum of losses."""


class ClassQuestion(Question):
    """Its outputs are log-probabilities. Options of several tasks compete, and AUC is within each task."""

    def __init__(self, options: Sequence[ClassName], spellings: dict[str, str] | None = None) -> None:
        self.options, self._spellings = options, spellings or {}

    @classmethod
    def of(cls, task: Task) -> "ClassQuestion":
        return cls([ClassName(task.name, label) for label in task.classes], task.labels_by_spelling())

    def read(self, cell: str) -> str | None:
        return self._spellings.get(plain(cell))

    def losses(self, outputs: "Tensor", truth: "Tensor") -> "Tensor":
        return outputs[..., range(len(truth)), truth].neg().clamp_max(GREATEST_LOSS)

    def scores(self, outputs: Floats, truth: Integers, weights: Floats) -> dict[str, Floats]:
        return {
            "acc": accuracies(outputs.argmax(1), truth, weights),
            "bacc": balanced_accuracies(outputs.argmax(1), truth, weights),
            "auc": np.nanmean(list(self.class_aucs(outputs, truth, weights).values()), 0),
        }

    def class_aucs(self, outputs: Floats, truth: Integers, weights: Floats) -> dict[ClassName, Floats]:
        """Each class that occurs against its task's others, on the probabilities within the task."""
        tasks, found = np.array([option.task for option in self.options]), {}
        for label in np.unique(truth).tolist():
            rows = tasks[truth] == tasks[label]
            own = np.where(tasks == tasks[label], outputs[rows], 2 * NEVER)
            within = own[:, label] - np.logaddexp.reduce(own, 1)
            with np.errstate(invalid="ignore"):
                found[self.options[label]] = aucs(within, truth[rows] == label, weights[:, rows])
        return found

    def word(self, outputs: "Tensor") -> dict[str, float]:
        return {str(name): round(value, 6) for name, value in zip(self.options, outputs.exp().tolist(), strict=True)}
