"""Commands that run a whole federation on one machine."""

import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from fedslide.cli.options import (
    Changes,
    Device,
    Encoder,
    FeaturesFrom,
    InputSize,
    Macenko,
    Out,
    ScenarioTiling,
    Seed,
    SiteColumn,
    existing,
    parse_changes,
    parse_epsilon,
)
from fedslide.cli.output import loading, print_table
from fedslide.common.runtime.errors import PROBLEMS_SHOWN, InputError

if TYPE_CHECKING:
    from fedslide.simulations.results import Results

Scenario = Annotated[str, typer.Argument(help="tcga6, ai4skin, tcga6-skin, auto, or a TOML file.")]
Data = Annotated[
    Path | None, typer.Option(metavar="COHORT", callback=existing, help="Without it, a synthetic cohort is used.")
]
Folds = Annotated[str | None, typer.Option(metavar="0,1", help="The test folds to run. By default all.")]
FoldColumn = Annotated[str | None, typer.Option(metavar="NAME", help="The column of folds, if not fold.")]
Jobs = Annotated[
    int | None, typer.Option(metavar="N", min=1, help="Runs side by side. By default one a GPU, or one a core up to 8.")
]
METHODS_HELP = (
    "fedslide (the default), a baseline such as derpp, a .py file of your own, or the group joining, paper, "
    "ablations or all. Switches follow a plus, as in adafgrad+small-buffer. Repeatable."
)


def demo(out: Out = Path("out/demo"), device: Device = "auto") -> None:
    """Run a small federation from start to end, on synthetic slides."""
    with loading():
        from fedslide.simulations.demo import run_demo
    _print_results(run_demo(out, device), out)


def simulate(
    scenario: Scenario,
    out: Out,
    data: Data = None,
    method: Annotated[list[str] | None, typer.Option(metavar="NAME", help=METHODS_HELP)] = None,
    folds: Folds = None,
    fold_column: FoldColumn = None,
    site_column: SiteColumn = None,
    pooled: Annotated[bool, typer.Option("--pooled", help="Put all slides at one site.")] = False,
    sites: Annotated[int | None, typer.Option(metavar="N", min=1, help="Deal the patients out to N sites.")] = None,
    skew: Annotated[
        float, typer.Option(metavar="X", min=0, help="Those sites' label skew: 0 is none, 2 is strong.")
    ] = 0,
    draws: Annotated[int | None, typer.Option(metavar="N", min=1, help="N random splits in place of folds.")] = None,
    order: Annotated[str | None, typer.Option(metavar="TASK,TASK", help="The tasks in another order.")] = None,
    seed: Seed = 0,
    device: Device = "auto",
    encoder: Encoder = None,
    tiling: ScenarioTiling = None,
    macenko: Macenko = False,
    input_size: InputSize = None,
    features_from: FeaturesFrom = None,
    changes: Changes = None,
    tuning: Annotated[bool, typer.Option("--tuning", help="Score on patients held out of the training folds.")] = False,
    epsilon: Annotated[
        str | None,
        typer.Option(metavar="E", help="Each patient's privacy budget, as at a real site. By default no noise."),
    ] = None,
    jobs: Jobs = None,
    figures: Annotated[bool, typer.Option(help="Draw the report's figures.")] = True,
) -> None:
    """Replay a federation on one machine, and score it."""
    numbers, settings, budget = _parse_folds(folds), parse_changes(changes), parse_epsilon(epsilon)
    with loading():
        from fedslide.simulations.simulate import simulate
    results = simulate(
        scenario,
        out,
        data=data,
        methods=method or ["fedslide"],
        folds=numbers,
        fold_column=fold_column,
        site_column=site_column,
        pooled=pooled,
        seed=seed,
        device=device,
        encoder=encoder,
        tiling=tiling,
        macenko=macenko,
        input_size=input_size,
        features_from=features_from,
        settings=settings,
        tuning=tuning,
        jobs=jobs,
        draws=draws,
        order=None if order is None else order.split(","),
        sites=sites,
        skew=skew,
        figures=figures,
        epsilon=budget,
    )
    _print_results(results, out)
    for slide in results.left_out[:PROBLEMS_SHOWN]:
        print(f"Left out: {slide.reason}", file=sys.stderr)
    if any(slide.status == "failed" for slide in results.left_out):
        raise typer.Exit(1)


def centres(
    out: Out,
    scenario: Scenario = "auto",
    data: Data = None,
    folds: Folds = None,
    fold_column: FoldColumn = None,
    site_column: SiteColumn = None,
    seeds: Annotated[int, typer.Option(metavar="N", min=1, help="Draws of the new centre's slides.")] = 5,
    seed: Seed = 0,
    device: Device = "auto",
    encoder: Encoder = None,
    tiling: ScenarioTiling = None,
    input_size: InputSize = None,
    changes: Changes = None,
    jobs: Jobs = None,
) -> None:
    """Redo the SCDA paper's experiments: across centres, with few slides, and in the embedding."""
    numbers, settings = _parse_folds(folds), parse_changes(changes)
    with loading():
        from fedslide.simulations.centres.experiments import study_centres, transfer_table
    from fedslide.simulations.studies.study import Reading

    reading = Reading(data, numbers, fold_column, site_column, encoder=encoder, tiling=tiling, input_size=input_size)
    findings = study_centres(scenario, out, reading, seeds, seed, device, jobs, settings)
    print(f"bACC on {findings.data} data")
    print_table(*transfer_table(findings), 2)
    print(f"Report: {out / 'centres.html'}")


def _parse_folds(folds: str | None) -> list[int] | None:
    try:
        return None if folds is None else [int(fold) for fold in folds.split(",")]
    except ValueError:
        raise InputError(f"--folds {folds} is not a list of numbers. Write it like --folds 0,1.") from None


def _print_results(results: "Results", out: Path) -> None:
    from fedslide.simulations.report.tables import summary
    from fedslide.simulations.studies.variants import JOINING

    sizes = f"{results.slides} slides, {len(results.sites)} site{'s' * (len(results.sites) > 1)}"
    print(f"{results.scenario} on {results.data} data: {sizes}, scored on {results.scored_on}")
    table = summary(results)
    print_table(table.headings, (list(map(str, row)) for row in table.rows), 1)
    for name, method in results.methods.items():
        if method.epsilon:
            spent = max(fold.epsilon_spent or 0 for fold in method.folds)
            print(f"{name} is private: the most that any patient has spent is ε = {spent:.2f} of {method.epsilon:g}")
    if set(JOINING) <= results.methods.keys():
        print(f"What each hospital gains by joining: {out / 'tables' / 'by-site.csv'}")
    if withheld := max((method.folds[0].withheld for method in results.methods.values()), key=len):
        slides, sites = sum(row.slides for row in withheld), len({row.site for row in withheld})
        print(f"Withheld by the sites' policy in the first fold: {slides} slides, at {sites} of the sites")
    print(f"Report: {out / 'report.html'}")
