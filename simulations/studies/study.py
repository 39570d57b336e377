"""A scenario joined to its cohort: all that is checked and extracted before any training."""

import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

from fedslide.client.cohorts.checking import check_bags
from fedslide.client.cohorts.cohort import Cohort
from fedslide.client.cohorts.listing import is_bag
from fedslide.client.cohorts.slide import Slide
from fedslide.client.extraction.bag_folder import Outcome
from fedslide.client.extraction.extract import with_bags
from fedslide.common.encoders.feature_spec import FeatureSpec
from fedslide.common.encoders.recipe import Recipe
from fedslide.common.encoders.table import DEFAULT_ENCODER, text_side
from fedslide.common.output.progress import say
from fedslide.common.runtime.errors import InputError, refuse, suggest
from fedslide.common.tasks.task import Task
from fedslide.simulations.studies.folds import Ratios, draw, split, with_folds, with_sites
from fedslide.simulations.studies.scenario import Scenario
from fedslide.simulations.studies.timeline import Timeline, at_one_site
from fedslide.simulations.synthetic.cohorts import Shape, generate_cohort


@dataclass(frozen=True)
class Reading:
    """The user's choices of how to read a cohort. None leaves one to the scenario."""

    data: Path | None = None
    folds: Sequence[int] | None = None
    fold_column: str | None = None
    site_column: str | None = None
    pooled: bool = False
    encoder: str | None = None
    tiling: str | None = None
    macenko: bool = False
    input_size: int | None = None
    features_from: str | None = None
    draws: int | None = None
    order: Sequence[str] | None = None
    sites: int | None = None
    skew: float = 0

    def check(self) -> None:
        if sum(map(bool, (self.pooled, self.site_column, self.sites))) > 1:
            raise InputError("Sites come from either --pooled, --site-column or --sites. Give only one.")
        if self.draws is not None and self.fold_column:
            raise InputError("--draws makes its own splits. Give either it or --fold-column.")
        if self.skew and not self.sites:
            raise InputError("--skew is for sites that are dealt out. Add --sites N.")
        if not 0 <= self.skew <= 1000 or any(count is not None and count < 1 for count in (self.draws, self.sites)):
            raise InputError("--draws and --sites must be 1 or more, and --skew from 0 to 1000.")


@dataclass(frozen=True)
class Study:
    name: str
    """The cohort's."""
    generated: bool
    from_pixels: bool
    tasks: list[Task]
    slides: list[Slide]
    spec: FeatureSpec
    folds: list[int]
    ratios: dict[str, Ratios] | None
    """Given when the folds are random draws."""
    timeline: Timeline
    left_out: list[Outcome]
    unlabelled: int
    digests: dict[str, str]
    """Of the bags, by path."""
    text_encoder: str

    def split(self, fold: int, tuning: bool, seed: int) -> tuple[list[Slide], list[Slide]]:
        if self.ratios is None:
            return split(self.slides, fold, tuning, seed)
        training, test = draw(self.slides, fold, self.ratios, tuning, seed)
        if not test:
            raise InputError("No class has patients enough for a share of them to be scored. Leave out --draws.")
        return training, test


@contextmanager
def open_study(plan: Scenario, reading: Reading, seed: int, device: str) -> Iterator[Study]:
    reading.check()
    if reading.data is None and plan.file.data:
        reading = replace(reading, data=plan.folder / plan.file.data)
    with tempfile.TemporaryDirectory() as scratch:
        yield _study(plan, Cohort(reading.data or _generate(plan, Path(scratch), seed)), reading, seed, device)


def _study(plan: Scenario, cohort: Cohort, reading: Reading, seed: int, device: str) -> Study:
    encoder, tiling = reading.encoder or plan.file.encoder or DEFAULT_ENCODER, reading.tiling or plan.file.tiling
    recipe = Recipe.choose(encoder, tiling, reading.macenko, reading.input_size)
    site_column = cohort.column(reading.site_column, "site")
    fold_column = None if reading.draws else cohort.column(reading.fold_column, "fold")
    slides = cohort.slides(site_column, fold_column, plan.declared_tasks())
    if not (site_column or reading.pooled or reading.sites):
        say("The table has no site column, so all slides are at one site. --site-column names another column.")
    tasks = _in_order(plan, plan.tasks(slides), reading.order)
    ratios = {plan.named(name, tasks, f"{plan.name}: ratios"): shares for name, shares in plan.file.ratios.items()}
    asks_for_pixels = bool(reading.encoder or reading.tiling or reading.macenko or reading.input_size)
    slides = cohort.with_files(plan.label(slides, tasks), from_pixels=asks_for_pixels)
    # Folds come before pooling and dealing, so that all such runs have the same test slides.
    slides = sorted(slides if fold_column else with_folds(slides, seed), key=lambda slide: slide.slide_id)
    if reading.sites:
        slides = with_sites(slides, reading.sites, reading.skew, seed)
    elif reading.pooled or not site_column:
        slides = at_one_site(slides)

    timeline = plan.timeline(slides, tasks, reading.pooled)
    arriving = {slide.task for slide in slides if (slide.site, slide.task) in timeline.arrivals}
    if not arriving:
        raise InputError(f"Under {plan.name} no slide reaches any site. Check its sites' orders against the table.")
    if absent := [task.name for task in tasks if task.name not in arriving]:
        say(f"Left out, because no site has slides for them: {', '.join(absent)}.")
    slides = [slide for slide in slides if slide.task in arriving]
    _chosen_folds(slides, reading, cohort)  # Before hours of extraction.

    from_pixels = not is_bag(slides[0].path)
    slides, left_out = with_bags(slides, recipe, device)
    if not slides:
        refuse([outcome.reason for outcome in left_out])
    digests: dict[str, str] = {}
    spec = check_bags(slides, reading.features_from, digests=digests)
    made_here = spec.weights_hash is not None and recipe.encoder.name == spec.encoder
    return Study(
        name=cohort.folder.resolve().name,
        generated=reading.data is None,
        from_pixels=from_pixels,
        tasks=[task for task in tasks if task.name in arriving],
        slides=slides,
        spec=spec,
        folds=_chosen_folds(slides, reading, cohort),
        ratios=ratios if reading.draws else None,
        timeline=timeline,
        left_out=left_out,
        unlabelled=len(cohort.unlabelled),
        digests=digests,
        text_encoder=plan.file.text_encoder or text_side(spec.encoder if spec.weights_hash else None, made_here),
    )


def _in_order(plan: Scenario, tasks: Sequence[Task], order: Sequence[str] | None) -> list[Task]:
    if order is None:
        return list(tasks)
    names = [plan.named(name, tasks, "--order") for name in order]
    if sorted(names) != sorted(task.name for task in tasks):
        raise InputError(f"--order must name each task once: {', '.join(task.name for task in tasks)}.")
    return sorted(tasks, key=lambda task: names.index(task.name))


def _generate(plan: Scenario, folder: Path, seed: int) -> Path:
    if not plan.file.tasks:
        raise InputError(f"The scenario {plan.name} reads its tasks from a cohort's table. Give --data COHORT.")
    say("No --data was given, so this runs on a synthetic cohort. Its scores say nothing about real slides.")
    wanted = plan.file.synthetic
    sites = tuple(wanted.sites or plan.file.sites or Shape.sites)
    shape = Shape(sites, wanted.patients, width=wanted.width, holdings=wanted.sites, seed=seed)
    return generate_cohort(folder, plan.tasks(), shape)


def _chosen_folds(slides: Sequence[Slide], reading: Reading, cohort: Cohort) -> list[int]:
    folds, present = reading.folds, sorted({slide.fold for slide in slides if slide.fold is not None})
    if reading.draws:
        present = list(range(reading.draws))
    elif len(present) < 2:
        raise InputError(
            f"{cohort.table.path} gives only one fold, which leaves nothing to train on. Add folds or patients."
        )
    unknown = [fold for fold in folds or () if fold not in present]
    refuse([f"{cohort.table.path} has no fold {fold}. {suggest('', map(str, present))}" for fold in unknown])
    return sorted(set(folds or present))
