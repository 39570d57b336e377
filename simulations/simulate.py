"""`simulate`: check everything, run each method on each fold, and write the results."""

import tempfile
from collections import defaultdict
from collections.abc import Mapping, Sequence
from importlib.metadata import version
from os import PathLike
from pathlib import Path

from fedslide.client.cohorts.cohort import Cohort, check_bags
from fedslide.client.cohorts.slide import Slide, patients_of
from fedslide.client.extraction.extract import with_bags
from fedslide.common.devices import choose_devices, usable_cores
from fedslide.common.encoders.recipe import Recipe
from fedslide.common.encoders.table import DEFAULT_ENCODER, text_side
from fedslide.common.errors import InputError, look_up, refuse, suggest
from fedslide.common.files import make_folder, write_file, write_table
from fedslide.common.progress import say
from fedslide.common.tasks.task import Task
from fedslide.server.prototypes import class_phrasings, make_prototype
from fedslide.server.state import Federation
from fedslide.simulations.baselines.table import ALL_METHODS
from fedslide.simulations.folds import split, with_folds
from fedslide.simulations.pool import run_trials
from fedslide.simulations.report import render_report
from fedslide.simulations.results import FoldResult, MethodResult, Prediction, Results
from fedslide.simulations.scenario import Scenario
from fedslide.simulations.synthetic import Shape, generate_cohort
from fedslide.simulations.trial import Trial

POOLED = "pooled"
MAX_DEFAULT_JOBS = 8


def simulate(
    scenario: str | PathLike[str],
    out: str | PathLike[str],
    *,
    data: str | PathLike[str] | None = None,
    methods: str | Sequence[str] = ("fedslide",),
    folds: Sequence[int] | None = None,
    fold_column: str | None = None,
    site_column: str | None = None,
    pooled: bool = False,
    seed: int = 0,
    device: str = "auto",
    encoder: str | None = None,
    tiling: str = "regions",
    macenko: bool = False,
    input_size: int | None = None,
    features_from: str | None = None,
    settings: Mapping[str, object] | None = None,
    tuning: bool = False,
    jobs: int | None = None,
    synthetic: bool = False,
) -> Results:
    """Replay a federation on one machine, and write its results to the folder `out`.

    A cohort of slides is extracted first, as by `extract`, and slides that fail or are empty are left out.
    `settings` changes every method's defaults. `tuning` scores on patients held out of the training folds, and
    leaves the test fold unread. `synthetic` marks the outputs, for `data` that was generated.
    """
    plan, chosen_device, out = Scenario.load(str(scenario)), choose_devices(device)[0], Path(out)
    if pooled and site_column:
        raise InputError("--pooled puts all slides at one site. Give either it or --site-column.")
    recipe = Recipe.choose(encoder or DEFAULT_ENCODER, tiling, macenko, input_size)
    if jobs is not None and jobs < 1:
        raise InputError("--jobs must be 1 or more.")
    if data is None and plan.file.data:
        data = plan.folder / plan.file.data
    synthetic = synthetic or data is None
    federations = _federations(
        plan, [methods] if isinstance(methods, str) else methods, settings or {}, seed, synthetic
    )

    with tempfile.TemporaryDirectory() as scratch:
        cohort = Cohort(_generate(plan, Path(scratch), seed) if data is None else Path(data))
        sites, fold_source = None if pooled else cohort.column(site_column, "site"), cohort.column(fold_column, "fold")
        slides = cohort.slides(sites, fold_source)
        tasks = plan.tasks(slides)
        slides = cohort.with_files(plan.label(slides, tasks), from_pixels=encoder is not None)
        slides = slides if sites else [slide.replace(site=POOLED) for slide in slides]
        slides = slides if fold_source else with_folds(slides, seed)
        slides.sort(key=lambda slide: slide.slide_id)
        arrivals = plan.arrivals(slides, tasks, pooled)
        arriving = {task for _, task in arrivals} & {slide.task for slide in slides}
        if absent := [task.name for task in tasks if task.name not in arriving]:
            say(f"No site has slides for {', '.join(absent)}, which is left out.")
        tasks, slides = [t for t in tasks if t.name in arriving], [s for s in slides if s.task in arriving]
        chosen_folds = _chosen_folds(slides, folds, cohort)
        slides, left_out = with_bags(slides, recipe, device)
        if not slides:
            refuse([outcome.reason for outcome in left_out])
        splits = {fold: split(slides, fold, tuning, seed) for fold in _chosen_folds(slides, chosen_folds, cohort)}
        spec = check_bags(slides, features_from)
        make_folder(out / "models")
        made_here = spec.encoder if spec.weights_hash else None
        text_encoder = plan.file.text_encoder or text_side(made_here, trusted=recipe.encoder.name == made_here)
        federations = [federation.replace(text_encoder=text_encoder) for federation in federations]
        _prepare_text(federations, tasks)

        trials = [
            Trial(
                federation,
                fold,
                tasks,
                spec,
                _steps(training, arrivals, federation),
                test,
                plan.file.min_patients,
                chosen_device,
            )
            for federation in federations
            for fold, (training, test) in splits.items()
        ]
        default_jobs = 1 if chosen_device.type == "cuda" else min(usable_cores(), MAX_DEFAULT_JOBS)
        by_method = _run(trials, jobs or default_jobs, out)

    results = Results(
        scenario=Path(plan.name).name,
        data="synthetic" if synthetic else cohort.folder.resolve().name,
        synthetic=synthetic,
        scored_on="tuning patients" if tuning else "test folds",
        seed=seed,
        version=version("fedslide"),
        spec=spec,
        tasks={task.name: tuple(task.classes) for task in tasks},
        sites=tuple(sorted({site for site, _ in arrivals})),
        slides=len(slides),
        patients=len(patients_of(slides)),
        left_out=tuple(left_out),
        methods={f.method: MethodResult.of(f.settings, by_method[f.method]) for f in federations},
    )
    write_file(out / "results.json", results.model_dump_json(indent=1))
    write_file(out / "report.html", render_report(results))
    return results


def _federations(
    plan: Scenario, methods: Sequence[str], changes: Mapping[str, object], seed: int, synthetic: bool
) -> list[Federation]:
    from_file = {
        name: look_up(ALL_METHODS, name, "method").defaults.changed(values, f"{plan.name}, settings.{name}")
        for name, values in plan.file.settings.items()
    }
    return [
        Federation(
            method=name,
            settings=from_file.get(name, look_up(ALL_METHODS, name, "method").defaults).changed(changes, "--set"),
            seed=seed,
            synthetic=synthetic,
        )
        for name in dict.fromkeys(methods)
    ]


def _generate(plan: Scenario, folder: Path, seed: int) -> Path:
    if not plan.file.tasks:
        raise InputError(f"The scenario {plan.name} reads its tasks from a cohort's table. Give --data COHORT.")
    say("No --data was given, so this runs on a synthetic cohort. Its scores say nothing about real slides.")
    return generate_cohort(folder, plan.tasks(), Shape(sites=tuple(plan.file.sites) or Shape.sites, seed=seed))


def _chosen_folds(slides: Sequence[Slide], folds: Sequence[int] | None, cohort: Cohort) -> list[int]:
    present = sorted({slide.fold for slide in slides if slide.fold is not None})
    if len(present) < 2:
        raise InputError(
            f"{cohort.table.path} gives fewer than two folds, which leaves nothing to train on. Add folds or patients."
        )
    unknown = [fold for fold in folds or () if fold not in present]
    refuse([f"{cohort.table.path} has no fold {fold}. {suggest('', map(str, present))}" for fold in unknown])
    return sorted(set(folds or present))


def _prepare_text(federations: Sequence[Federation], tasks: Sequence[Task]) -> None:
    """Fill the prototype cache, so that the encoder is loaded once and a failure comes before any training."""
    if any(ALL_METHODS[federation.method].uses_text for federation in federations):
        for phrases in class_phrasings([(task, label) for task in tasks for label in task.classes]):
            make_prototype(federations[0].text_encoder, phrases)


def _steps(
    slides: Sequence[Slide], arrivals: Mapping[tuple[str, str], int], federation: Federation
) -> list[list[Slide]]:
    steps = defaultdict(list)
    for slide in slides:
        if (step := arrivals.get((slide.site or "", slide.task))) is not None:
            steps[step].append(slide)
    if ALL_METHODS[federation.method].sees_everything:
        return [[slide.replace(site=POOLED) for step in steps.values() for slide in step]]
    return [steps[step] for step in sorted(steps)]


def _run(trials: Sequence[Trial], jobs: int, out: Path) -> dict[str, list[FoldResult]]:
    """Run the trials, and write their models and predictions."""
    finished: dict[tuple[str, int], tuple[FoldResult, list[Prediction]]] = {}
    for trial, outcome in run_trials(trials, jobs):
        method, result = trial.federation.method, outcome.result
        write_file(out / "models" / f"{method}-fold{trial.fold}.safetensors", outcome.model)
        finished[method, trial.fold] = result, outcome.predictions
        say(f"{method}, fold {trial.fold}: ACC {result.metrics['acc']:.1f} in {result.seconds:.0f} s")
    by_method, rows = defaultdict(list), []
    for trial in trials:
        result, predictions = finished[trial.federation.method, trial.fold]
        by_method[trial.federation.method].append(result)
        rows += [(trial.federation.method, trial.fold, *prediction) for prediction in predictions]
    write_table(out / "predictions.csv", ("method", "fold", *Prediction._fields), rows)
    return by_method
