"""`simulate`: check everything, run each method on each fold, and write the results."""

import platform
import shlex
from collections.abc import Mapping, Sequence
from dataclasses import replace
from importlib.metadata import version
from os import PathLike
from pathlib import Path

import torch

from fedslide.client.cohorts.slide import patients_of
from fedslide.common.methods.protocol import UNBOUNDED
from fedslide.common.output.progress import progress, say
from fedslide.common.privacy.accountant import check_epsilon
from fedslide.common.runtime.devices import all_devices
from fedslide.common.runtime.errors import InputError, look_up
from fedslide.common.settings import Settings
from fedslide.common.storage.files import check_writable, write_file, write_table
from fedslide.common.sums.batches import Policy
from fedslide.common.tasks.task import ClassName
from fedslide.server.history.records import Federation
from fedslide.simulations.baselines.table import ALL_METHODS
from fedslide.simulations.report.page import write_report
from fedslide.simulations.results import MethodResult, Prediction, Results
from fedslide.simulations.studies.scenario import Scenario
from fedslide.simulations.studies.study import Reading, Study, open_study
from fedslide.simulations.studies.text_side import prepare_text
from fedslide.simulations.studies.timeline import ONE_SITE, Moment, Timeline, at_one_site
from fedslide.simulations.studies.variants import POOLED, Variant, read_variants
from fedslide.simulations.trials.pool import devices_for, run_trials
from fedslide.simulations.trials.saved_runs import SavedRuns, bag_digests, code_digest, digest_of
from fedslide.simulations.trials.trial import Trial, TrialOutcome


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
    draws: int | None = None,
    order: Sequence[str] | None = None,
    sites: int | None = None,
    skew: float = 0,
    figures: bool = True,
    epsilon: float | None = None,
) -> Results:
    """Replay a federation on one machine, and write its results to the folder `out`.

    A cohort of slides is extracted first, as by `extract`, and slides that fail or are empty are left out.
    `settings` changes every method's defaults. `tuning` scores on patients held out of the training folds, and
    leaves the test fold unread. `synthetic` marks the outputs, for `data` that was generated.
    `epsilon` gives every site that privacy budget. Without it, no noise is added.
    Runs that `out` already holds, from the same code, settings and data, are not run again.
    """
    plan, out = Scenario.load(str(scenario)), Path(out)
    all_devices(device)  # A wrong name is refused before any work.
    if jobs is not None and jobs < 1:
        raise InputError("--jobs must be 1 or more.")
    entries = [methods] if isinstance(methods, str) else list(methods)
    chosen = _with_settings(plan, read_variants(entries), settings or {}, pooled)
    epsilon = plan.file.epsilon if epsilon is None else check_epsilon(epsilon)
    unbounded = _unbounded(list(chosen), epsilon)
    cohort = None if data is None else Path(data)
    reading = Reading(
        cohort, folds, fold_column, site_column, pooled, encoder, tiling, macenko, input_size, features_from
    )
    reading = replace(reading, draws=draws, order=order, sites=sites, skew=skew)
    check_writable(out)
    with open_study(plan, reading, seed, device) as study:
        synthetic = synthetic or study.generated
        left = [variant for variant in chosen if variant.name not in unbounded]
        not_run = unbounded | prepare_text(left, study, plan.file.aligned_with_text)
        federations = {
            variant: Federation(
                method=variant.base, settings=own, seed=seed, text_encoder=study.text_encoder, synthetic=synthetic
            )
            for variant, own in chosen.items()
            if variant.name not in not_run
        }
        trials = _trials(study, federations, tuning, seed, plan.file.policy, epsilon)
        bags, code, devices = bag_digests(study.slides), code_digest(), devices_for(trials, device)
        outcomes = _run(trials, SavedRuns(out, bags, study.digests, [code, devices[0].type]), devices, jobs)

    runs: dict[str, list[tuple[Trial, TrialOutcome]]] = {variant.name: [] for variant in federations}
    for trial, outcome in zip(trials, outcomes, strict=True):
        runs[trial.variant.name].append((trial, outcome))
    results = Results(
        scenario=Path(plan.name).name,
        data="synthetic" if synthetic else study.name,
        synthetic=synthetic,
        scored_on="tuning patients" if tuning else "test folds",
        seed=seed,
        version=version("fedslide"),
        spec=study.spec,
        tasks={task.name: tuple(task.classes) for task in study.tasks},
        sites=tuple(sorted({site for site, _ in study.timeline.arrivals})),
        slides=len(study.slides),
        patients=len(patients_of(study.slides)),
        left_out=tuple(study.left_out),
        methods={
            variant.name: MethodResult.of(
                federation.settings, variant.epsilon(epsilon), [outcome.result for _, outcome in runs[variant.name]]
            )
            for variant, federation in federations.items()
        },
        unlabelled=study.unlabelled,
        not_run=not_run,
        provenance={
            "command": _command(plan, reading, entries, settings or {}, seed=seed, tuning=tuning, epsilon=epsilon),
            "device": torch.cuda.get_device_name(devices[0])
            if devices[0].type == "cuda"
            else f"cpu, {platform.machine()}",
            "policy without noise": str(plan.file.policy),
            "python": platform.python_version(),
            **{package: version(package) for package in ("fedslide", "torch", "flwr", "numpy")},
            "text encoder": Path(study.text_encoder).name,
            "code digest": code[:16],
            "cohort digest": digest_of([(s.slide_id, s.patient, s.task, s.label, bags[s.path]) for s in study.slides])[
                :16
            ],
        },
    )
    rows = (
        (name, trial.fold, *row, *(round(chance, 6) for chance in chances))
        for name, own in runs.items()
        for trial, outcome in own
        for row, chances in zip(outcome.predictions, outcome.probabilities.tolist(), strict=True)
    )
    classes = (str(ClassName(task.name, label)) for task in study.tasks for label in task.classes)
    write_table(out / "predictions.csv", ("method", "fold", *Prediction._fields, *classes), rows)
    write_file(out / "results.json", results.model_dump_json(indent=1))
    with progress("Writing the report"):
        write_report(out, results, study.slides, runs, figures)
    return results


def _with_settings(
    plan: Scenario, variants: Sequence[Variant], changes: Mapping[str, object], pooled: bool
) -> dict[Variant, Settings]:
    """A switch overrides `--set`, which overrides the scenario."""
    known = {**ALL_METHODS, **{variant.base: variant.method() for variant in variants}}
    for name, values in plan.file.settings.items():
        look_up(known, name, "method").defaults.changed(values, f"{plan.name}, settings.{name}")

    def settings(variant: Variant) -> Settings:
        method = known[variant.base]
        own = {
            **(method.when_pooled if pooled or POOLED in variant.switches else {}),
            **plan.file.settings.get(variant.base, {}),
        }
        return variant.switched(method.defaults.changed(own, variant.base).changed(changes, "--set"))

    return {variant: settings(variant) for variant in variants}


def _unbounded(variants: Sequence[Variant], epsilon: float | None) -> dict[str, str]:
    """Why a group's members must be left out."""
    refused = [each for each in variants if each.epsilon(epsilon) and not each.method().heads_under_noise()]
    for variant in refused:
        if not variant.from_group or len(refused) == len(variants):
            raise InputError(f"{variant.name} {UNBOUNDED}. Leave out --epsilon, or name it as {variant.base}+open.")
        say(f"{variant.name} is left out. It {UNBOUNDED}.")
    return {variant.name: f"It {UNBOUNDED}." for variant in refused}


def _trials(
    study: Study,
    federations: Mapping[Variant, Federation],
    tuning: bool,
    seed: int,
    policy: Policy,
    epsilon: float | None,
) -> list[Trial]:
    in_turn = Timeline({(ONE_SITE, task.name): step for step, task in enumerate(study.tasks)})
    trials = []
    for fold in study.folds:
        training, test = study.split(fold, tuning, seed)
        for variant, federation in federations.items():
            moments, scored = study.timeline.moments(training), test
            if variant.sees_everything:
                moments = [Moment(at_one_site([slide for moment in moments for slide in moment.slides]))]
            elif POOLED in variant.switches:
                moments, scored = in_turn.moments(at_one_site(training)), at_one_site(test)
            trials.append(
                Trial(
                    variant,
                    federation,
                    fold,
                    study.tasks,
                    study.spec,
                    moments,
                    scored,
                    policy,
                    variant.epsilon(epsilon),
                    with_homes=True,
                )
            )
    return trials


def _run(
    trials: Sequence[Trial], saved: SavedRuns, devices: Sequence[torch.device], jobs: int | None
) -> list[TrialOutcome]:
    done = {index: outcome for index, trial in enumerate(trials) if (outcome := saved.find(trial))}
    if done:
        say(f"{len(done)} of {len(trials)} runs were saved earlier, and are not run again.")
    left = [index for index in range(len(trials)) if index not in done]
    for position, outcome, models in run_trials([trials[index] for index in left], devices, jobs):
        trial, result = trials[left[position]], outcome.result
        saved.save(trial, outcome, models)
        done[left[position]] = outcome
        say(f"{trial.variant.name}, fold {trial.fold}: ACC {result.metrics['acc']:.1f} in {result.seconds:.0f} s")
        for warning in result.warnings:
            say(f"  Note: {warning}.")
        for name, reason in result.held.items():
            say(f"  {name} was held: {reason}.")
    return [done[index] for index in range(len(trials))]


def _command(
    plan: Scenario, reading: Reading, methods: Sequence[str], changes: Mapping[str, object], **options: object
) -> str:
    """Folders are left out of paths, so that a report can be passed on."""
    words = ["fedslide", "simulate", Path(plan.name).name, "--out", "DIR"]
    words += [word for entry in methods for word in ("--method", Path(entry).name)]
    words += [word for key, value in changes.items() for word in ("--set", f"{key}={value}")]
    for name, value in {**vars(reading), **options}.items():
        if value:
            text = ",".join(map(str, value)) if name in ("folds", "order") else str(value)
            shown = Path(text).absolute().name if name in ("data", "encoder") else text
            words += [f"--{name.replace('_', '-')}", *([] if value is True else [shown])]
    return shlex.join(words)
