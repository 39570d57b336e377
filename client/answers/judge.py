"""From probabilities and distances to an answer with a status."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Literal

import torch
from torch import Tensor

from fedslide.common.model import Model
from fedslide.common.questions.table import SUBTYPE
from fedslide.common.release.abstention import Verdict
from fedslide.common.runtime.errors import InputError, suggest
from fedslide.common.tasks.task import find_task

Status = Verdict | Literal["empty", "failed"]


@dataclass(frozen=True)
class Answer:
    slide_id: str
    status: Status
    reason: str = ""
    predicted_task: str | None = None
    predicted_label: str | None = None
    probability: float | None = None
    probabilities: dict[str, float] = field(default_factory=dict)
    """By `task/label`, among all the model's classes."""
    distance: float | None = None
    """From the nearest known class. A usual slide's is 0."""
    log_probabilities: Tensor | None = field(default=None, repr=False, compare=False)

    def noting(self, note: str) -> "Answer":
        return replace(self, reason=f"{self.reason} {note}".strip())


class Judge:
    def __init__(self, model: Model, task: str | None = None) -> None:
        """`task` limits the answers to its classes. Probabilities stay among all, so that the limit inflates none."""
        self.model, self._task = model, None if task is None else find_task(model.tasks, task)
        if task is not None and self._task is None:
            raise InputError(f"The model has no task {task!r}. {suggest(task, (each.name for each in model.tasks))}")
        self.classes, self._question = list(map(str, model.classes)), SUBTYPE(model.classes)
        self._barred = torch.tensor([self._is_barred(name.task) for name in model.classes])
        self._shapes = [index for index, shape in enumerate(model.shapes) if not self._is_barred(shape.task)]

    def _is_barred(self, task: str) -> bool:
        return self._task is not None and task != self._task.name

    def slide(self, slide_id: str, log_probabilities: Tensor, distances: Tensor | None) -> Answer:
        return self._answer(
            slide_id, log_probabilities, None if distances is None else float(distances[self._shapes].min())
        )

    def patient(self, patient: str, slides: Sequence[Answer]) -> Answer:
        """The mean of the slides' probabilities. An unfamiliar slide counts only where there is no other."""
        answered = [slide for slide in slides if slide.log_probabilities is not None]
        used = [slide for slide in answered if slide.status != "unfamiliar"] or answered
        if not used:
            status: Status = "failed" if any(slide.status == "failed" for slide in slides) else "empty"
            return Answer(patient, status, "No slide has an answer.")
        mean = torch.stack([s.log_probabilities for s in used if s.log_probabilities is not None]).exp().mean(0)
        answer = self._answer(
            patient, mean.log(), min((s.distance for s in used if s.distance is not None), default=None)
        )
        if len({(slide.predicted_task, slide.predicted_label) for slide in used if slide.status == "ok"}) > 1:
            answer = replace(answer, status="uncertain").noting("The slides have different sure answers.")
        return answer.noting(f"It rests on {len(used)} of {len(slides)} slides." if len(used) < len(slides) else "")

    def _answer(self, name: str, log_probabilities: Tensor, distance: float | None) -> Answer:
        best, likeliest = (
            int(log_probabilities.masked_fill(self._barred, -torch.inf).argmax()),
            int(log_probabilities.argmax()),
        )
        by_class, thresholds = self._question.word(log_probabilities), self.model.thresholds
        probability = by_class[self.classes[best]]
        verdict, reason = thresholds.verdict(probability, distance), ""
        if verdict == "unfamiliar":
            known = f"the slides of {self._task.name}" if self._task else "all that the model has learned"
            reason = f"It is unlike {known}. Check the organ, the stain and the scan."
        elif verdict == "uncertain" and thresholds.least_probability > 1:
            reason = "Too few patients have checked this model for any answer to be sure."
            if thresholds.stated_accuracy:
                reason = (
                    f"No probability was shown to be {thresholds.stated_accuracy:.0%} accurate on validation patients."
                )
        elif verdict == "uncertain":
            reason = f"The probability is under {thresholds.least_probability:g}."
        answer = Answer(
            name, verdict, reason, *self.model.classes[best], probability, by_class, distance, log_probabilities
        )
        return answer.noting(f"It looks more like {self.classes[likeliest]}." if best != likeliest else "")
