"""The results as tables, for the terminal and for report.html."""

from collections.abc import Mapping
from statistics import fmean
from typing import NamedTuple

from fedslide.common.pages import render_page
from fedslide.simulations.results import MethodResult, Metrics, Results

MAIN = {
    "acc": "ACC",
    "bacc": "bACC",
    "masked_acc": "Masked ACC",
    "auc": "AUC",
    "macc": "mACC",
    "bwt": "BWT",
    "fwt": "FWT",
    "fgt": "FGT",
}
FURTHER = {
    "mean_masked_acc": "Mean masked ACC",
    "mean_auc": "mAUC",
    "bwt_class_il": "BWT, class-incremental",
    "fwt_class_il": "FWT, class-incremental",
    "fgt_class_il": "FGT, class-incremental",
}
HEADS = {"hit": "HIT head", "closed_form": "closed-form head"}


class Row(NamedTuple):
    cells: list[str]
    is_head: bool


class Table(NamedTuple):
    headings: list[str]
    rows: list[Row]


def score_table(results: Results, columns: Mapping[str, str], spreads: bool) -> Table:
    """A row for each method and, where it fuses two heads, for each head alone."""

    def cells(metrics: Metrics, spread: Metrics) -> list[str]:
        return [_number(name, metrics[name], spread.get(name)) for name in columns]

    rows = []
    for name, method in results.methods.items():
        rows.append(Row([name, *cells(method.metrics, method.spread if spreads else {})], False))
        if len(method.heads) > 1:
            rows += [Row([HEADS[head], *cells(metrics, {})], True) for head, metrics in method.heads.items()]
    return Table(["Method", *columns.values()], rows)


def _number(metric: str, value: float | None, spread: float | None) -> str:
    digits = 3 if "auc" in metric else 1
    if value is None:
        return "-"
    return f"{value:z.{digits}f}" + ("" if spread is None else f" ± {spread:.{digits}f}")


def _mean_by_stage(method: MethodResult) -> list[dict[str, float]]:
    stages = []
    for index in range(max(len(fold.accuracy_by_stage) for fold in method.folds)):
        folds = [fold.accuracy_by_stage[index] for fold in method.folds if index < len(fold.accuracy_by_stage)]
        stages.append({task: fmean(fold[task] for fold in folds if task in fold) for fold in folds for task in fold})
    return stages


def render_report(results: Results) -> str:
    return render_page(
        "fedslide.simulations",
        "report.html.jinja",
        results=results,
        main=score_table(results, MAIN, spreads=True),
        further=score_table(results, FURTHER, spreads=True),
        by_stage={name: _mean_by_stage(method) for name, method in results.methods.items()},
        withheld=max((method.folds[0] for method in results.methods.values()), key=lambda fold: len(fold.withheld)),
    )
