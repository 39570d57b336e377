"""`simulate`: check everything, run each method on each fold, and write the results."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from importlib.metadata import version
from itertools import product
from os import PathLike
from pathlib import Path

from fedslide.client.cohorts.slide import Slide, patients_of
from fedslide.common.devices import choose_devices
from fedslide.common.errors import InputError, look_up
from fedslide.common.files import make_folder, write_file, write_table
from fedslide.common.progress import say
from fedslide.common.tasks.task import Task
from fedslide.server.prototypes import class_phrasings, make_prototype
from fedslide.server.state import Federation
from fedslide.simulations.baselines.table import ALL_METHODS
from fedslide.simulations.folds import split
from fedslide.simulations.pool import run_trials
from fedslide.simulations.report import render_report
from fedslide.simulations.results import FoldResult, MethodResult, Prediction, Results
from fedslide.simulations.scenario import Scenario
from fedslide.simulations.study import Reading, at_one_site, open_study
from fedslide.simulations.trial import Trial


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
    tiling: str | None = None,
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
    if jobs is not None and jobs < 1:
        raise InputError("--jobs must be 1 or more.")
    federations = _federations(plan, [methods] if isinstance(methods, str) else methods, settings or {}, seed)
    cohort = None if data is None else Path(data)
    reading = Reading(
        cohort, folds, fold_column, site_column, pooled, encoder, tiling, macenko, input_size, features_from
    )
    with open_study(plan, reading, seed, device) as study:
        synthetic = synthetic or study.generated
        federations = [each.replace(text_encoder=study.text_encoder, synthetic=synthetic) for each in federations]
        make_folder(out / "models")
        _prepare_text(federations, study.tasks)
        trials = []
        for federation, fold in product(federations, study.folds):
            training, test = split(study.slides, fold, tuning, seed)
            steps = _steps(training, study.arrivals, federation)
            trials.append(
                Trial(federation, fold, study.tasks, study.spec, steps, test, plan.file.min_patients, chosen_device)
            )
        by_method = _run(trials, jobs, out)

    results = Results(
        scenario=Path(plan.name).name,
        data="synthetic" if synthetic else study.name,
        synthetic=synthetic,
        scored_on="tuning patients" if tuning else "test folds",
        seed=seed,
        version=version("fedslide"),
        spec=study.spec,
        tasks={task.name: tuple(task.classes) for task in study.tasks},
        sites=tuple(sorted({site for site, _ in study.arrivals})),
        slides=len(study.slides),
        patients=len(patients_of(study.slides)),
        left_out=tuple(study.left_out),
        methods={f.method: MethodResult.of(f.settings, by_method[f.method]) for f in federations},
    )
    write_file(out / "results.json", results.model_dump_json(indent=1))
    write_file(out / "report.html", render_report(results))
    return results


def _federations(plan: Scenario, methods: Sequence[str], changes: Mapping[str, object], seed: int) -> list[Federation]:
    from_file = {
        name: look_up(ALL_METHODS, name, "method").defaults.changed(values, f"{plan.name}, settings.{name}")
        for name, values in plan.file.settings.items()
    }
    return [
        Federation(
            method=name,
            settings=from_file.get(name, look_up(ALL_METHODS, name, "method").defaults).changed(changes, "--set"),
            seed=seed,
        )
        for name in dict.fromkeys(methods)
    ]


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
        return [at_one_site([slide for step in steps.values() for slide in step])]
    return [steps[step] for step in sorted(steps)]


def _run(trials: Sequence[Trial], jobs: int | None, out: Path) -> dict[str, list[FoldResult]]:
    """Run the trials, and write their models and predictions."""
    finished: dict[tuple[str, int], tuple[FoldResult, list[Prediction]]] = {}
    for index, outcome in run_trials(trials, jobs):
        trial = trials[index]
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
