"""`extract`, and the cached extraction behind every command that accepts slides."""

import hashlib
from collections.abc import Sequence
from dataclasses import replace
from os import PathLike
from pathlib import Path

from fedslide.client.cohorts.listing import SLIDE_SUFFIXES, Paths, is_bag, not_read, one_file_each
from fedslide.client.cohorts.slide import Slide
from fedslide.client.extraction.bag_folder import BagFolder, Outcome, Source, spec_of_bags
from fedslide.common.encoders.recipe import Recipe
from fedslide.common.encoders.table import DEFAULT_ENCODER
from fedslide.common.encoders.tilings import check_mpp
from fedslide.common.output.pages import render_page
from fedslide.common.storage.files import cache_folder, make_folder, write_file, write_table

SUMMARY_COLUMNS = ("slide_id", "status", "regions", "reason")


def extract(
    slides: Paths,
    out: str | PathLike[str],
    *,
    encoder: str = DEFAULT_ENCODER,
    tiling: str | None = None,
    mpp: float | None = None,
    macenko: bool = False,
    input_size: int | None = None,
    device: str = "auto",
    fp32: bool = False,
    overwrite: bool = False,
) -> list[Outcome]:
    """Write a bag for each slide among the files and folders `slides`. A bad slide fails alone.

    `mpp` overrides the slides' own resolution. `device` may name several GPUs, such as `cuda:0,cuda:1`.
    `tiling` is by default that of the bags in `out`, or else the encoder's. Only `overwrite` replaces bags that were
    made with other settings.
    """
    recipe = Recipe.choose(encoder, tiling, macenko, input_size)
    if (made := spec_of_bags(Path(out))) and made.encoder == recipe.encoder.name and not overwrite:
        recipe = replace(
            Recipe.choose(encoder, tiling or made.tiling, macenko, input_size), wanted_revision=made.revision
        )
    unread: list[Path] = []
    mpp = None if mpp is None else check_mpp(mpp, "--mpp")
    sources = [
        Source(name, path, mpp) for name, path in one_file_each(slides, SLIDE_SUFFIXES, "slides", unread).items()
    ]
    from fedslide.client.extraction.pipeline import Pipeline
    from fedslide.common.runtime.devices import choose_devices

    devices = choose_devices(device)
    folder = BagFolder(make_folder(Path(out)), recipe.origin)  # A bad folder is refused before any download.
    folder.check_nothing_is_lost(sources, overwrite)
    outcomes = Pipeline(recipe, folder, devices, fp32).run(sources)
    with folder.lock(""):
        _write_summary(folder, unread)
    return outcomes


def _write_summary(folder: BagFolder, unread: Sequence[Path]) -> None:
    outcomes = folder.outcomes()
    rows = ([getattr(outcome, column) for column in SUMMARY_COLUMNS] for outcome in outcomes)
    write_table(folder.path / "summary.csv", SUMMARY_COLUMNS, rows)
    doubtful_first = sorted(outcomes, key=lambda outcome: (outcome.status == "ok", not outcome.reason))
    pictured = {outcome.slide_id for outcome in outcomes if folder.picture(outcome.slide_id).exists()}
    page = render_page(
        "fedslide.client",
        "tissue.html.jinja",
        outcomes=doubtful_first,
        pictured=pictured,
        origin=folder.origin,
        unread=list(map(not_read, unread)),
    )
    write_file(folder.path / "tissue.html", page)


def extract_cached(
    sources: Sequence[Source], recipe: Recipe, device: str, cache: Path | None = None
) -> list[tuple[Outcome, Path]]:
    """Each slide's outcome and bag. Bags are filed by feature spec and by the slide's path, so none is made twice."""
    from fedslide.client.extraction.pipeline import Pipeline
    from fedslide.common.runtime.devices import choose_devices

    devices = choose_devices(device)
    folder = BagFolder((cache or cache_folder("bags")) / recipe.digest, recipe.origin)
    filed = [
        Source(hashlib.sha256(repr((s.path.resolve(), s.mpp)).encode()).hexdigest()[:24], s.path, s.mpp)
        for s in sources
    ]
    outcomes = Pipeline(recipe, folder, devices).run(filed)
    return [
        (outcome.replace(slide_id=source.slide_id), folder.bag(outcome.slide_id))
        for source, outcome in zip(sources, outcomes, strict=True)
    ]


def with_bags(
    slides: Sequence[Slide], recipe: Recipe, device: str, cache: Path | None = None
) -> tuple[list[Slide], list[Outcome]]:
    """A cohort's slides with their bags, extracted where need be, and the outcomes of those that gave none."""
    if all(is_bag(slide.path) for slide in slides):
        return list(slides), []
    found = extract_cached([Source(s.slide_id, Path(s.path), s.mpp) for s in slides], recipe, device, cache)
    kept = [
        slide.replace(path=str(bag))
        for slide, (outcome, bag) in zip(slides, found, strict=True)
        if outcome.status == "ok"
    ]
    return kept, [outcome for outcome, _ in found if outcome.status != "ok"]
