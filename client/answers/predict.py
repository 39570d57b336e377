"""`predict`: a model's answer for each slide."""

from os import PathLike
from pathlib import Path

from fedslide.client.answers.explain import Explainer, find_slides
from fedslide.client.answers.files import answer_files
from fedslide.client.answers.judge import Answer, Judge
from fedslide.client.answers.models import open_model
from fedslide.client.answers.outputs import write_answers, write_page
from fedslide.client.answers.patients import answer_patients, read_patients
from fedslide.client.cohorts.listing import BAG_SUFFIXES, SLIDE_SUFFIXES, Paths, one_file_each
from fedslide.client.extraction.bag_folder import Source
from fedslide.common.encoders.tilings import check_mpp
from fedslide.common.release.scorer import Scorer
from fedslide.common.runtime.devices import choose_devices, suited_to
from fedslide.common.runtime.errors import InputError
from fedslide.common.storage.files import make_folder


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
    slides: str | PathLike[str] | None = None,
    patients: str | PathLike[str] | None = None,
    heatmaps: bool = True,
) -> list[Answer]:
    """Answer for each slide or bag among the files and folders `inputs`, and write the answers to `out`.

    `model` is a model file or a site's folder, which gives its home model. Slides are extracted as the model's were.
    `task` limits the answer to one task's classes. A slide that fails gets that status, and the rest go on.
    `slides` is a folder of the bags' slides, to draw on. `patients` is a table with `slide_id` and `patient_id`.
    """
    if patients is not None and out is None:
        raise InputError("The patients' answers are written to a folder. Give out too.")
    mpp = None if mpp is None else check_mpp(mpp, "--mpp")
    files = one_file_each(inputs, BAG_SUFFIXES + SLIDE_SUFFIXES, "slides or bags")
    chosen_device = choose_devices(suited_to(device, files.values()))[0]
    sources = [Source(slide_id, path, mpp) for slide_id, path in files.items()]
    patient_of = None if patients is None else read_patients(Path(patients), files)
    slide_files = find_slides(sources, None if slides is None else Path(slides))
    release, allowed_encoder = open_model(Path(model), chosen_device)
    judge, scorer = Judge(release, task), Scorer(release, chosen_device)
    folder = None if out is None else make_folder(Path(out))
    explain = Explainer(scorer, slide_files, folder / "heatmaps", mpp, heatmaps) if folder else None
    answered = answer_files(sources, scorer, judge, features_from, encoder or allowed_encoder, device)
    found = {answer.slide_id: answer for answer in (explain(answered) if explain else (pair[0] for pair in answered))}
    answers = [found[slide_id] for slide_id in files]
    if folder and explain:
        by_patient = answer_patients(judge, answers, patient_of) if patient_of else []
        write_answers(folder / "predictions.csv", "slide_id", answers, release)
        (folder / "patient-predictions.csv").unlink(missing_ok=True)
        if by_patient:
            write_answers(folder / "patient-predictions.csv", "patient_id", by_patient, release)
        write_page(folder / "predictions.html", release, task, answers, by_patient, explain.pictures)
    return answers
