"""`predict`: a model's answer for each slide."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from os import PathLike
from pathlib import Path
from typing import Literal

import torch

from fedslide.client.cohorts.bag_files import BAG_SUFFIXES, EmptyBagError, read_bag
from fedslide.client.cohorts.listing import files_by_id
from fedslide.common.bags import Bag
from fedslide.common.devices import choose_device
from fedslide.common.errors import InputError, refuse, suggest
from fedslide.common.files import make_folder, write_table
from fedslide.common.inference import Scorer
from fedslide.common.model import Model
from fedslide.common.progress import tracked
from fedslide.common.tasks.task import find_task

COLUMNS = ("slide_id", "predicted_task", "predicted_label", "probability", "status", "reason")


@dataclass(frozen=True)
class Answer:
    slide_id: str
    status: Literal["ok", "empty", "failed"]
    reason: str = ""
    predicted_task: str | None = None
    predicted_label: str | None = None
    probability: float | None = None
    probabilities: dict[str, float] = field(default_factory=dict)
    """By `task/label`, among all the model's classes."""


def predict(
    model: str | PathLike[str],
    inputs: str | PathLike[str] | Sequence[str | PathLike[str]],
    out: str | PathLike[str] | None = None,
    *,
    task: str | None = None,
    device: str = "auto",
) -> list[Answer]:
    """Answer for each bag among the files and folders `inputs`, and write `out/predictions.csv` if `out` is given.

    `task` limits the answer to one task's classes. A slide that fails gets that status, and the rest go on.
    """
    release, chosen_device = Model.load(Path(model)), choose_device(device)
    allowed = _allowed_classes(release, task)
    paths = [Path(inputs)] if isinstance(inputs, str | PathLike) else [Path(path) for path in inputs]
    files = files_by_id(paths, BAG_SUFFIXES)
    if not files:
        raise InputError(f"There are no bags in {', '.join(map(str, paths))}. Give .h5 files or a folder of them.")
    refuse([f"{found[0]} and {found[1]} have the same slide id. Rename one." for found in files.values() if found[1:]])
    if out is not None:
        make_folder(Path(out))

    answers: dict[str, Answer] = {}
    readable: list[str] = []
    mismatched: list[str] = []

    def bags() -> Iterator[Bag]:
        for slide_id, (path,) in tracked(files.items(), "Predicting"):
            try:
                bag, spec = read_bag(path)
                if fault := spec.mismatch(release.spec):
                    mismatched.append(f"{path} has {fault} by this model. Extract it as the model's slides were.")
                    raise InputError(mismatched[-1])
            except InputError as error:
                answers[slide_id] = Answer(
                    slide_id, "empty" if isinstance(error, EmptyBagError) else "failed", str(error)
                )
            else:
                readable.append(slide_id)
                yield bag

    scores = Scorer(release, chosen_device)(bags())
    if not readable:
        refuse(mismatched)
    rows = release.fusion.log_probabilities(scores) if readable else torch.zeros(0, len(allowed))
    names = list(map(str, release.classes))
    for slide_id, row in zip(readable, rows, strict=True):
        best = int(row.masked_fill(~allowed, -torch.inf).argmax())
        probabilities = [round(value, 6) for value in row.exp().tolist()]
        by_class = dict(zip(names, probabilities, strict=True))
        answers[slide_id] = Answer(slide_id, "ok", "", *release.classes[best], probabilities[best], by_class)

    ordered = [answers[slide_id] for slide_id in files]
    if out is not None:
        table = ([*(getattr(a, column) for column in COLUMNS), *map(a.probabilities.get, names)] for a in ordered)
        write_table(Path(out) / "predictions.csv", (*COLUMNS, *names), table)
    return ordered


def _allowed_classes(model: Model, name: str | None) -> torch.Tensor:
    task = None if name is None else find_task(model.tasks, name)
    if name is not None and task is None:
        raise InputError(f"The model has no task {name!r}. {suggest(name, (task.name for task in model.tasks))}")
    return torch.tensor([task is None or class_name.task == task.name for class_name in model.classes])
