"""A scenario: which tasks are learned, and when each reaches each site."""

import sys
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

from pydantic import Field, NonNegativeInt, PositiveFloat, PositiveInt, model_validator

from fedslide.client.cohorts.labels import infer_tasks, resolve_labels
from fedslide.client.cohorts.slide import Slide
from fedslide.common.output.progress import say
from fedslide.common.privacy.accountant import Epsilon
from fedslide.common.runtime.errors import InputError, refuse, suggest
from fedslide.common.storage.records import Record
from fedslide.common.sums.batches import Policy
from fedslide.common.tasks.task import Task, built_in_tasks, find_task, load_task, plain
from fedslide.simulations.studies.timeline import Timeline

BUILT_IN = {path.stem: path for path in sorted(Path(__file__).with_name("scenarios").glob("*.toml"))}
AUTO = "auto"


class SitePlan(Record):
    order: tuple[str, ...] | None = None
    """The tasks that the site contributes, one to a step. By default the scenario's."""
    start: NonNegativeInt = 0
    """The step at which the first of them arrives."""
    at: dict[str, NonNegativeInt] = {}
    """A step for single tasks, which overrides the order."""
    leaves: NonNegativeInt | None = None
    """The first step at which the site is away."""
    returns: NonNegativeInt | None = None

    @model_validator(mode="after")
    def _leaves_first(self) -> Self:
        if self.returns is not None and (self.leaves is None or self.returns <= self.leaves):
            raise ValueError("returns needs an earlier step for leaves")
        return self

    @property
    def absence(self) -> range:
        return range(0) if self.leaves is None else range(self.leaves, self.returns or sys.maxsize)


class SyntheticPlan(Record):
    """The cohort that is generated when there is no data."""

    width: PositiveInt = 64
    patients: PositiveInt = 12
    """For each class at each site."""
    sites: dict[str, tuple[str, ...]] = {}
    """The tasks that each site holds."""


class ScenarioFile(Policy):
    """The policy's keys hold for every site."""

    epsilon: Epsilon | None = None
    tasks: tuple[str, ...] = ()
    data: Path | None = None
    encoder: str | None = None
    tiling: str | None = None
    synthetic: SyntheticPlan = SyntheticPlan()
    text_encoder: str | None = None
    aligned_with_text: bool = False
    """The features are in the text encoder's own space."""
    ratios: dict[str, tuple[PositiveFloat, PositiveFloat, PositiveFloat]] = {}
    """By task, the training, validation and test shares of a random draw."""
    sites: dict[str, SitePlan] = {}
    settings: dict[str, dict[str, Any]] = Field(default={})
    """Changes to each method's defaults."""


@dataclass(frozen=True)
class Scenario:
    name: str
    file: ScenarioFile = field(default_factory=ScenarioFile)
    folder: Path = Path()

    @classmethod
    def load(cls, name: str) -> "Scenario":
        if name == AUTO:
            return cls(name)
        if name in BUILT_IN:
            return cls(name, ScenarioFile.from_toml(BUILT_IN[name]))
        if name.lower().endswith(".toml") or Path(name).is_file():
            return cls(name, ScenarioFile.from_toml(Path(name)), Path(name).parent)
        raise InputError(f"Unknown scenario {name!r}. {suggest(name, [*BUILT_IN, AUTO])} Or give a .toml file.")

    def declared_tasks(self) -> list[Task]:
        return [load_task(entry, self.folder) for entry in self.file.tasks if entry.lower().endswith(".toml")]

    def tasks(self, slides: Sequence[Slide] = ()) -> list[Task]:
        """The tasks in order. One that is neither a file nor built in takes its classes from the table."""
        if not self.file.tasks:
            return infer_tasks(slides)
        from_table = infer_tasks(
            [slide for slide in slides if slide.task and not find_task(built_in_tasks().values(), slide.task)]
        )
        try:
            tasks = [find_task(from_table, entry) or load_task(entry, self.folder) for entry in self.file.tasks]
        except InputError as error:
            raise InputError(f"{self.name}: {error}") from None
        names = [plain(task.name) for task in tasks]
        refuse(
            [f"{self.name}: task {name!r} is listed twice. Remove one." for name in set(names) if names.count(name) > 1]
        )
        return tasks

    def label(self, slides: Sequence[Slide], tasks: Sequence[Task]) -> list[Slide]:
        """The slides with their short names. A scenario file may pick some tasks from a larger table."""
        if self.name not in BUILT_IN:
            others = {name for name in {slide.task for slide in slides} if name and not find_task(tasks, name)}
            if others and any(slide.task not in others for slide in slides):
                say(f"Left out, because {self.name} does not list them: the slides of {', '.join(sorted(others))}.")
                slides = [slide for slide in slides if slide.task not in others]
        return resolve_labels(slides, tasks)

    def named(self, name: str, tasks: Sequence[Task], place: str) -> str:
        """A task's short name."""
        if not (task := find_task(tasks, name)):
            remedy = suggest(name, (task.name for task in tasks))
            raise InputError(f"{place} names the unknown task {name!r}. {remedy}")
        return task.name

    def timeline(self, slides: Sequence[Slide], tasks: Sequence[Task], pooled: bool) -> Timeline:
        """What arrives while its site is away waits for the site's return."""
        sites = {plain(slide.site or ""): slide.site or "" for slide in slides}
        plans: dict[str, SitePlan] = defaultdict(SitePlan)
        for name, plan in () if pooled else self.file.sites.items():
            if plain(name) not in sites:
                raise InputError(f"{self.name}: the cohort has no site {name!r}. {suggest(name, sites.values())}")
            plans[sites[plain(name)]] = plan
        steps = {}
        for site in sites.values():
            plan = plans[site]
            order = [task.name for task in tasks] if plan.order is None else plan.order
            if len(set(order)) < len(order):
                raise InputError(f"{self.name}: sites.{site}.order lists a task twice. Remove one.")
            for name, step in [*((name, plan.start + index) for index, name in enumerate(order)), *plan.at.items()]:
                task = self.named(name, tasks, f"{self.name}: sites.{site}")
                steps[site, task] = plan.returns if step in plan.absence else step
        arrivals = {key: step for key, step in steps.items() if step is not None}
        return Timeline(arrivals, {site: plan.absence for site, plan in plans.items() if plan.absence})
