"""Answering for files, which may be slides or bags, and may be bad."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from torch import Tensor

from fedslide.client.answers.judge import Answer, Judge, Status
from fedslide.client.answers.models import MisfitError, check_features
from fedslide.client.cohorts.bag_files import EmptyBagError, read_bag
from fedslide.client.cohorts.listing import is_bag
from fedslide.client.extraction.bag_folder import Source
from fedslide.client.extraction.extract import extract_cached
from fedslide.common.bags import Bag, in_groups
from fedslide.common.encoders.recipe import Recipe
from fedslide.common.output.progress import tracked
from fedslide.common.release.familiarity import distances
from fedslide.common.release.scorer import Scorer
from fedslide.common.runtime.errors import InputError, refuse


class Grounds(NamedTuple):
    """What an answer rests on."""

    file: Path
    bag: Bag
    descriptors: Sequence[Tensor]


def answer_files(
    sources: Sequence[Source], scorer: Scorer, judge: Judge, features_from: str | None, encoder: str | None, device: str
) -> Iterator[tuple[Answer, Grounds | None]]:
    """Each answer while its bag is in memory, and last the slides that failed or are empty."""
    model, files = scorer.model, {source.slide_id: source.path for source in sources}
    unanswered: dict[str, Answer] = {}
    notes: dict[str, str] = {}
    if slides := [source for source in sources if not is_bag(source.path)]:
        for outcome, bag_file in extract_cached(slides, Recipe.matching(model.spec, encoder), device):
            files[outcome.slide_id], notes[outcome.slide_id] = bag_file, outcome.reason
            if outcome.status != "ok":
                unanswered[outcome.slide_id] = Answer(outcome.slide_id, outcome.status, outcome.reason)
    readable: list[str] = []
    mismatched: list[str] = []

    def bags() -> Iterator[Bag]:
        usual = model.spec
        for slide_id in tracked([slide_id for slide_id in files if slide_id not in unanswered], "Predicting"):
            try:
                bag, spec = read_bag(files[slide_id], features_from)
                check_features(files[slide_id], spec, model)
                if fault := spec.mismatch(usual):  # The model may state less than the bags do.
                    raise InputError(f"{files[slide_id]} has {fault}, as in the bags before it. Extract all alike.")
            except InputError as error:
                mismatched.extend([str(error)] if isinstance(error, MisfitError) else [])
                status: Status = "empty" if isinstance(error, EmptyBagError) else "failed"
                unanswered[slide_id] = Answer(slide_id, status, str(error))
                continue
            if model.network and model.network.architecture.patches and not spec.patches:
                notes[slide_id] = "The model learned from patches too, and this bag has none."
            usual = usual.completed_by(spec)
            readable.append(slide_id)
            yield bag

    names = iter(readable)
    for group in in_groups(bags()):
        descriptors, far = scorer.describe(group), distances(model.shapes, group) if model.shapes else None
        for row, log_probabilities in enumerate(scorer.log_probabilities(descriptors)):
            name = next(names)
            answer = judge.slide(name, log_probabilities, None if far is None else far[row])
            yield (
                answer.noting(notes.get(name, "")),
                Grounds(files[name], group[row], [own[row] for own in descriptors]),
            )
    if not readable:
        refuse(mismatched)
    yield from ((answer, None) for answer in unanswered.values())
