"""`predict`: a model's answer for each slide."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from os import PathLike
from pathlib import Path
from typing import Literal

import torch

from fedslide.client.cohorts.bag_files import EmptyBagError, read_bag
from fedslide.client.extraction.bag_folder import Source
from fedslide.client.extraction.extract import extract_cached
from fedslide.client.listing import BAG_SUFFIXES, SLIDE_SUFFIXES, Paths, is_bag, one_file_each
from fedslide.client.models import MisfitError, check_features, open_model
from fedslide.common.bags import Bag
from fedslide.common.devices import choose_devices
from fedslide.common.encoders.recipe import Recipe
from fedslide.common.errors import InputError, refuse, suggest
from fedslide.common.files import make_folder, write_table
from fedslide.common.inference import Scorer
from fedslide.common.model import Model
from fedslide.common.progress import tracked
from fedslide.common.tasks.task import find_task
from fedslide.common.tilings import check_mpp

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
    inputs: Paths,
    out: str | PathLike[str] | None = None,
    *,
    task: str | None = None,
    features_from: str | None = None,
    encoder: str | None = None,
    mpp: float | None = None,
    device: str = "auto",
) -> list[Answer]:
    """Answer for each slide or bag among the files and folders `inputs`, and write `out/predictions.csv`.

    `model` is a model file or a site's folder. Slides are extracted as the model's were.
    `task` limits the answer to one task's classes. A slide that fails gets that status, and the rest go on.
    """
    (release, allowed_encoder), chosen_device = open_model(Path(model)), choose_devices(device)[0]
    allowed = _allowed_classes(release, task)
    mpp = None if mpp is None else check_mpp(mpp, "--mpp")
    files = one_file_each(inputs, BAG_SUFFIXES + SLIDE_SUFFIXES, "slides or bags")
    sources = [Source(slide_id, path, mpp) for slide_id, path in files.items() if not is_bag(path)]
    recipe = Recipe.matching(release.spec, encoder or allowed_encoder) if sources else None
    if out is not None:
        make_folder(Path(out))

    answers: dict[str, Answer] = {}
    notes: dict[str, str] = {}
    for outcome, bag_file in extract_cached(sources, recipe, device) if recipe else ():
        files[outcome.slide_id], notes[outcome.slide_id] = bag_file, outcome.reason
        if outcome.status != "ok":
            answers[outcome.slide_id] = Answer(outcome.slide_id, outcome.status, outcome.reason)
    readable: list[str] = []
    mismatched: list[str] = []

    def bags() -> Iterator[Bag]:
        for slide_id in tracked([slide_id for slide_id in files if slide_id not in answers], "Predicting"):
            try:
                bag, spec = read_bag(files[slide_id], features_from)
                check_features(files[slide_id], spec, release)
            except InputError as error:
                mismatched.extend([str(error)] if isinstance(error, MisfitError) else [])
                answers[slide_id] = Answer(
                    slide_id, "empty" if isinstance(error, EmptyBagError) else "failed", str(error)
                )
                continue
            if release.network and release.spec.patches and not spec.patches:
                notes[slide_id] = "The model learned from patches too, and this bag has none."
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
        answers[slide_id] = Answer(
            slide_id, "ok", notes.get(slide_id, ""), *release.classes[best], probabilities[best], by_class
        )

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
