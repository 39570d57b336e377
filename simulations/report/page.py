"""Writes report.html, and its tables and figures as files of their own."""

from collections.abc import Sequence
from pathlib import Path

from fedslide.client.cohorts.slide import Slide
from fedslide.common.output.pages import render_page
from fedslide.common.storage.files import make_folder, write_file
from fedslide.simulations.report.tables import Runs, Tables
from fedslide.simulations.results import Results

FIGURES = ("figure4-classes", "figure5-forgetting", "figure6-confidence", "figure7-embeddings", "confusion")


def write_report(out: Path, results: Results, slides: Sequence[Slide], runs: Runs, with_figures: bool) -> None:
    source = Tables(results, runs)
    tables = {
        "table1-scores": source.main(),
        "table2-running-means": source.running_means(),
        "table3-ablations": source.ablations(),
        "table4-zeroslide": source.against_zeroslide(),
        "abstention": source.abstention(),
        "by-site": source.by_site(),
        "by-stage": source.by_stage(),
        "costs": source.costs(),
        "withheld": source.withheld(),
        "settings": source.settings(),
    }
    figures = {}
    if with_figures:
        from fedslide.simulations.report.figures import draw_figures  # Seconds of imports.

        figures = draw_figures(results, slides, runs, source.compared)
    # What an earlier run left must not pass for this one's.
    for name, table in tables.items():
        path = make_folder(out / "tables") / f"{name}.csv"
        path.unlink(missing_ok=True)
        if table.rows:
            table.write(path, results.data)
    for name in FIGURES:
        (out / "figures" / f"{name}.svg").unlink(missing_ok=True)
        if name in figures:
            write_file(make_folder(out / "figures") / f"{name}.svg", figures[name])
    page = render_page("fedslide.simulations", "report.html.jinja", results=results, tables=tables, figures=figures)
    write_file(out / "report.html", page)
