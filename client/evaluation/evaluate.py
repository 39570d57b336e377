"""`evaluate`: how well a model does on a hospital's own labelled slides."""

from collections.abc import Sequence
from os import PathLike
from pathlib import Path

import numpy as np
import torch

from fedslide.client.answers.files import answer_files
from fedslide.client.answers.judge import Answer, Judge
from fedslide.client.answers.models import open_model, seen_by
from fedslide.client.answers.outputs import write_answers
from fedslide.client.cohorts.bag_files import BagFile
from fedslide.client.cohorts.checking import copies
from fedslide.client.cohorts.cohort import Cohort
from fedslide.client.cohorts.labels import resolve_labels
from fedslide.client.cohorts.slide import Slide, patients_of
from fedslide.client.evaluation.measures import Cases, measure
from fedslide.client.evaluation.report import Evaluation, write_report
from fedslide.client.extraction.bag_folder import Source
from fedslide.common.model import Model
from fedslide.common.questions.scores import NEVER
from fedslide.common.questions.table import SUBTYPE
from fedslide.common.release.scorer import Scorer
from fedslide.common.runtime.devices import choose_devices, suited_to
from fedslide.common.runtime.errors import InputError, refuse
from fedslide.common.storage.files import make_folder
from fedslide.common.tasks.task import ClassName


def evaluate(
    model: str | PathLike[str],
    data: str | PathLike[str],
    out: str | PathLike[str],
    *,
    site_column: str | None = None,
    features_from: str | None = None,
    encoder: str | None = None,
    seed: int = 0,
    device: str = "auto",
) -> Evaluation:
    """Score a model on the cohort `data`, and write a report to the folder `out`.

    Slides that give no answer are left out. So are the patients that the model is known to have learned from.
    """
    if seed < 0:
        raise InputError("--seed must be 0 or more.")
    cohort, chosen_device = Cohort(Path(data)), choose_devices(device)[0]
    release, allowed_encoder = open_model(Path(model), chosen_device)
    listed = resolve_labels(cohort.slides(cohort.column(site_column, "site"), tasks=release.tasks), release.tasks)
    seen, digests = seen_by(Path(model)), {}
    slides = cohort.with_files([slide for slide in listed if not seen.has(slide.patient)], encoder is not None)
    folder, sources = make_folder(Path(out)), [Source(s.slide_id, Path(s.path), s.mpp) for s in slides]

    chosen_device = choose_devices(suited_to(device, (slide.path for slide in slides)))[0]
    scorer, encoder, found = Scorer(release, chosen_device), encoder or allowed_encoder, {}
    paths = {slide.slide_id: slide.path for slide in slides}
    for answer, grounds in answer_files(sources, scorer, Judge(release), features_from, encoder, device):
        found[answer.slide_id] = answer
        digests.update({paths[answer.slide_id]: BagFile(grounds.bag, release.spec).digest} if grounds else {})
    refuse(copies(slides, digests))
    # A bag that was learned from gives its patient away under any id.
    again = patients_of(slide for slide in slides if digests.get(slide.path) in seen.bags)
    slides = [slide for slide in slides if slide.patient not in again]
    if not slides:
        raise InputError(f"{model} has learned from all the patients in {data}. Evaluate it on others.")
    scored = {slide.slide_id for slide in slides}
    left_out = {s.slide_id: "The model has learned from its patient." for s in listed if s.slide_id not in scored}
    left_out |= dict.fromkeys(cohort.unlabelled, "It has no label.")
    answers = [found[slide.slide_id] for slide in slides]
    unanswered = {answer.slide_id: answer.reason for answer in answers if answer.log_probabilities is None}
    if len(unanswered) == len(answers):
        refuse(list(unanswered.values()))
    # A class that no site could teach has a row too, and its slides count as wrong.
    classes = list(dict.fromkeys([*release.classes, *(slide.class_name for slide in slides)]))
    cases = _cases(
        [pair for pair in zip(slides, answers, strict=True) if pair[0].slide_id not in unanswered], classes, release
    )
    by_task, by_site = (
        {str(name): cases.where(values == name) for name in np.unique(values) if name}
        for values in (cases.task, cases.site)
    )
    question = SUBTYPE(classes)
    evaluation = Evaluation(
        data=cohort.folder.resolve().name,
        release=release.release,
        synthetic=release.synthetic,
        overall=measure(cases, question, seed),
        by_task={name: measure(own, question, seed) for name, own in by_task.items()},
        by_site={name: measure(own, question, seed) for name, own in by_site.items()},
        left_out=left_out | unanswered,
        failed=sum(answer.status == "failed" for answer in answers),
    )
    truth = {column: [getattr(slide, column) for slide in slides] for column in ("task", "label")}
    write_answers(folder / "predictions.csv", "slide_id", answers, release, truth)
    groups = {
        "all": cases,
        **{f"task {n}": own for n, own in by_task.items()},
        **{f"site {n}": own for n, own in by_site.items()},
    }
    write_report(folder, evaluation, release, groups, list(map(str, classes)))
    return evaluation


def _cases(pairs: Sequence[tuple[Slide, Answer]], classes: Sequence[ClassName], model: Model) -> Cases:
    slides, answers = [slide for slide, _ in pairs], [answer for _, answer in pairs]
    scores = torch.full((len(pairs), len(classes)), NEVER, dtype=torch.float64)
    scores[:, : len(model.classes)] = torch.stack(
        [a.log_probabilities for a in answers if a.log_probabilities is not None]
    )
    return Cases(
        patient=np.array([slide.patient for slide in slides]),
        task=np.array([slide.task for slide in slides]),
        site=np.array([slide.site or "" for slide in slides]),
        truth=np.array([classes.index(slide.class_name) for slide in slides]),
        verdict=np.array([answer.status for answer in answers]),
        log_probabilities=scores.numpy(),
    )
