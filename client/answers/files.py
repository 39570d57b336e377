"""Answering for files, which may be slides or bags, and may be bad."""

from collections.abc import Iterator, Sequence
from pathlib import Path

from fedslide.client.answers.judge import Answer, Judge
from fedslide.client.cohorts.bag_files import EmptyBagError, read_bag
from fedslide.client.extraction.bag_folder import Source
from fedslide.client.extraction.extract import extract_cached
from fedslide.client.listing import is_bag
from fedslide.client.models import MisfitError, check_features
from fedslide.common.bags import Bag
from fedslide.common.encoders.recipe import Recipe
from fedslide.common.errors import InputError, refuse
from fedslide.common.inference import Scorer
from fedslide.common.progress import tracked


def answer_files(
    sources: Sequence[Source], scorer: Scorer, judge: Judge, features_from: str | None, encoder: str | None, device: str
) -> tuple[list[Answer], dict[str, Path]]:
    """The answers in order, and each slide's bag. A slide that fails gets that status, and the rest go on."""
    model, files = scorer.model, {source.slide_id: source.path for source in sources}
    answers: dict[str, Answer] = {}
    notes: dict[str, str] = {}
    if slides := [source for source in sources if not is_bag(source.path)]:
        for outcome, bag_file in extract_cached(slides, Recipe.matching(model.spec, encoder), device):
            files[outcome.slide_id], notes[outcome.slide_id] = bag_file, outcome.reason
            if outcome.status != "ok":
                answers[outcome.slide_id] = Answer(outcome.slide_id, outcome.status, outcome.reason)
    readable: list[str] = []
    mismatched: list[str] = []

    def bags() -> Iterator[Bag]:
        for slide_id in tracked([slide_id for slide_id in files if slide_id not in answers], "Predicting"):
            try:
                bag, spec = read_bag(files[slide_id], features_from)
                check_features(files[slide_id], spec, model)
            except InputError as error:
                mismatched.extend([str(error)] if isinstance(error, MisfitError) else [])
                answers[slide_id] = Answer(
                    slide_id, "empty" if isinstance(error, EmptyBagError) else "failed", str(error)
                )
                continue
            if model.network and model.spec.patches and not spec.patches:
                notes[slide_id] = "The model learned from patches too, and this bag has none."
            readable.append(slide_id)
            yield bag

    scores = scorer(bags())
    if not readable:
        refuse(mismatched)
    for row, log_probabilities in enumerate(model.fusion.log_probabilities(scores) if readable else ()):
        answer = judge.slide(
            readable[row], log_probabilities, None if scores.distances is None else scores.distances[row]
        )
        answers[answer.slide_id] = answer.noting(notes.get(answer.slide_id, ""))
    return [answers[slide_id] for slide_id in files], files
