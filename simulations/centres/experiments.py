"""`centres`: how much the hospital matters, and what SCDA does about it."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import product
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from fedslide.client.cohorts.cache import Cache
from fedslide.client.cohorts.slide import Slide
from fedslide.common.methods.table import METHODS
from fedslide.common.model import Model
from fedslide.common.networks.inference import embed
from fedslide.common.output.pages import render_page
from fedslide.common.output.progress import progress
from fedslide.common.questions.scores import mean_of
from fedslide.common.runtime.errors import InputError
from fedslide.common.settings import Settings
from fedslide.common.storage.files import check_writable, make_folder, write_file, write_table
from fedslide.common.sums.batches import Policy
from fedslide.server.history.records import Federation
from fedslide.simulations.centres.figures import embedding_figure, few_shot_figure
from fedslide.simulations.centres.findings import ALL, FewShotPoint, Findings, TransferRow
from fedslide.simulations.centres.measures import bacc_at, centre_detection, draw_shots
from fedslide.simulations.studies.folds import split
from fedslide.simulations.studies.scenario import Scenario
from fedslide.simulations.studies.study import Reading, Study, open_study
from fedslide.simulations.studies.timeline import Moment, at_one_site
from fedslide.simulations.studies.variants import Variant
from fedslide.simulations.trials.pool import devices_for, run_trials
from fedslide.simulations.trials.trial import EVERYONE, NOTHING_LEAVES, Trial

SHOTS = (0, 2, 4, 6, 8, 10)
Embeddings = dict[str, NDArray[np.float32]]


@dataclass(frozen=True)
class Bench:
    """What all the experiments' runs share."""

    centres: list[str]
    policy: Policy
    device: str
    jobs: int | None
    settings: Settings

    def trial(
        self, study: Study, method: str, fold: int, training: list[Slide], seed: int, federated: bool = False
    ) -> Trial:
        """Inside one site nothing is sent to anyone, so no class is too small."""
        federation = Federation(method=method, settings=self.settings, seed=seed)
        slides, policy = (training, self.policy) if federated else (at_one_site(training), NOTHING_LEAVES)
        test = [slide for slide in study.slides if slide.fold == fold]
        return Trial(Variant(method), federation, fold, study.tasks, study.spec, [Moment(slides)], test, policy)


def study_centres(
    scenario: str,
    out: Path,
    reading: Reading,
    seeds: int = 5,
    seed: int = 0,
    device: str = "auto",
    jobs: int | None = None,
    changes: Mapping[str, object] = {},
) -> Findings:
    """`changes` are to SCDA's settings."""
    plan, settings = Scenario.load(scenario), METHODS["scda"].defaults.changed(changes, "--set")
    check_writable(out)
    with open_study(plan, reading, seed, device) as study:
        centres = sorted({slide.site or "" for slide in study.slides})
        if len(centres) < 2:
            raise InputError(
                "This study needs slides from two centres or more. Add a site column, or name one with --site-column."
            )
        bench = Bench(centres, plan.file.policy, device, jobs, settings)
        variants = {"simpleshot": (study, "simpleshot")}
        if study.from_pixels:
            with open_study(plan, replace(reading, macenko=True), seed, device) as normalised:
                variants["Macenko, simpleshot"] = normalised, "simpleshot"
        variants |= {"scda, pooled": (study, "scda"), "scda, federated": (study, "scda")}
        make_folder(out)
        transfer, detection, embeddings = _transfer(bench, variants, seed)
        findings = Findings(
            data="synthetic" if study.generated else study.name,
            synthetic=study.generated,
            centres=tuple(centres),
            folds=tuple(study.folds),
            transfer=tuple(transfer),
            few_shot=tuple(_few_shot(bench, study, range(seed, seed + seeds))),
            centre_detection=detection,
        )
    with progress("Drawing"):
        figures = {
            "few-shot": few_shot_figure(findings),
            "embeddings": embedding_figure(study.slides, embeddings, study.generated),
        }
    _write(out, findings, figures)
    return findings


def _transfer(
    bench: Bench, variants: dict[str, tuple[Study, str]], seed: int
) -> tuple[list[TransferRow], dict[str, float | None], Embeddings]:
    """Table 2, each method's centre detection, and its embeddings under the first fold's model."""
    groups = {**{centre: [centre] for centre in bench.centres}, ALL: bench.centres}
    trials, rows = [], []
    for name, (study, method) in variants.items():
        federated = name.endswith("federated")
        for group, fold in product([ALL] if federated else groups, study.folds):
            if training := [
                slide for slide in split(study.slides, fold, False, seed)[0] if slide.site in groups[group]
            ]:
                trials.append(bench.trial(study, method, fold, training, seed, federated))
                rows.append((name, group))
    scores: dict[tuple[str, str], dict[str, list[float | None]]] = {row: defaultdict(list) for row in rows}
    detections, cache = defaultdict(list), Cache()
    embeddings: Embeddings = {}
    for index, outcome, models in sorted(run_trials(trials, devices_for(trials, bench.device), bench.jobs)):
        (name, group), trial = rows[index], trials[index]
        for tested, centres in groups.items():
            scores[name, group][tested].append(bacc_at(centres, trial.test, outcome.predictions))
        if group == ALL and (network := Model.from_bytes(models[EVERYONE]).network):
            slides = variants[name][0].slides
            points = embed(network.build(), (cache.bag(slide.path) for slide in slides)).numpy()
            detections[name].append(centre_detection(slides, points, trial.fold))
            if len(slides) == len(variants["simpleshot"][0].slides):
                embeddings.setdefault(name, points)
    table = [
        TransferRow(method=name, trained_on=group, bacc={tested: mean_of(folds) for tested, folds in by_centre.items()})
        for (name, group), by_centre in scores.items()
    ]
    return table, {name: mean_of(folds) for name, folds in detections.items()}, embeddings


def _few_shot(bench: Bench, study: Study, seeds: Sequence[int]) -> list[FewShotPoint]:
    """Figure 2. Each seed has its own shots and, in turn, its own test fold. With no shots there is no SCDA."""
    trials, points = [], []
    for centre, shots, (turn, seed) in product(bench.centres, SHOTS, enumerate(seeds)):
        fold = study.folds[turn % len(study.folds)]
        pool = split(study.slides, fold, False, seed)[0]
        training = [s for s in pool if s.site != centre] + draw_shots(
            [s for s in pool if s.site == centre], shots, seed
        )
        if training:
            trials.append(bench.trial(study, "scda" if shots else "simpleshot", fold, training, seed))
            points.append((centre, shots))
    scores: dict[tuple[str, int], tuple[list[float], list[float]]] = {point: ([], []) for point in points}
    for index, outcome, _ in sorted(run_trials(trials, devices_for(trials, bench.device), bench.jobs)):
        centre = points[index][0]
        for found, centres in zip(scores[points[index]], ({centre}, set(bench.centres) - {centre}), strict=True):
            if (score := bacc_at(centres, trials[index].test, outcome.predictions)) is not None:
                found.append(score)
    return [
        FewShotPoint(new_centre=centre, shots=shots, at_new_centre=tuple(new), at_the_others=tuple(others))
        for (centre, shots), (new, others) in scores.items()
    ]


def transfer_table(findings: Findings) -> tuple[list[str], list[list[str]]]:
    tested = [*findings.centres, ALL]
    rows = [
        [
            row.method,
            row.trained_on,
            *(_number(row.bacc[centre]) for centre in tested),
            _number(findings.centre_detection.get(row.method) if row.trained_on == ALL else None),
        ]
        for row in findings.transfer
    ]
    return ["Method", "Trained on", *(f"At {centre}" for centre in tested), "Centre detection"], rows


def _number(value: float | None) -> str:
    return "" if value is None else f"{value:.1f}"


def _write(out: Path, findings: Findings, figures: dict[str, bytes]) -> None:
    headings, rows = transfer_table(findings)
    write_file(out / "centres.json", findings.model_dump_json(indent=1))
    write_table(out / "transfer.csv", [*headings, "Data"], ([*row, findings.data] for row in rows))
    for name, figure in figures.items():
        write_file(out / f"{name}.svg", figure)
    page = render_page(
        "fedslide.simulations", "centres.html.jinja", findings=findings, headings=headings, rows=rows, pictures=figures
    )
    write_file(out / "centres.html", page)
