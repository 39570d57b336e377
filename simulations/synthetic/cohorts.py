"""Generated cohorts of bags, for tests and for scenarios without data. They show nothing about real slides."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

import h5py
import numpy as np
from numpy.random import Generator
from numpy.typing import NDArray

from fedslide.common.runtime.seeds import derive_seed
from fedslide.common.storage.files import make_folder, write_table
from fedslide.common.tasks.task import ClassName, Task

Signal = Literal["diffuse", "foci", "patches"]
Floats = NDArray[np.floating]
FOCUS_SHARE = 0.03
TISSUE_KINDS = 6


@dataclass(frozen=True)
class Shape:
    sites: Sequence[str] = tuple(f"site{number}" for number in range(1, 9))
    patients: int = 12
    """For each class at each site."""
    regions: tuple[int, int] = (8, 24)
    width: int = 64
    patches: int = 0
    with_coordinates: bool = False
    signals: Mapping[str, Signal] = field(default_factory=dict)
    """Where a task's classes differ: in most regions (the default), in 3% of them, or only in the patches."""
    holdings: Mapping[str, Sequence[str]] = field(default_factory=dict)
    """The tasks of each site that does not hold them all."""
    seed: int = 0
    meanings: Mapping[ClassName, Floats] = field(default_factory=dict)
    """Unit text prototypes, for a cohort whose features are aligned with them."""


def generate_cohort(folder: Path, tasks: Sequence[Task], shape: Shape) -> Path:
    make_folder(folder / "features")
    rng = np.random.default_rng(shape.seed)
    rows: list[tuple[str, ...]] = []
    for task in tasks:
        for label in task.classes:
            for site in shape.sites:
                for _ in range(shape.patients if task.name in shape.holdings.get(site, [task.name]) else 0):
                    name = f"synthetic-{len(rows):06d}"
                    regions, patches, foci = _draw_bag(task.name, label, site, shape, rng)
                    with h5py.File(folder / "features" / f"{name}.h5", "w") as file:
                        file["features"] = regions.astype(np.float32)
                        if shape.with_coordinates:
                            file["coords"] = 512 * np.stack(np.divmod(range(len(regions)), math.isqrt(len(regions))), 1)
                        if foci is not None:
                            file["foci"] = foci
                        if patches is not None:
                            file["patch_features"] = patches.astype(np.float16)
                    rows.append((name, f"patient-{len(rows):06d}", task.name, label, site))
    write_table(folder / "labels.csv", ("slide_id", "patient_id", "task", "label", "site"), rows)
    return folder


def _draw_bag(
    task: str, label: str, site: str, shape: Shape, rng: Generator
) -> tuple[Floats, Floats | None, NDArray[np.int64] | None]:
    def pattern(*name: str, rows: int = 1) -> Floats:
        return np.random.default_rng(derive_seed(shape.seed, *name)).standard_normal((rows, shape.width))

    count, signal = int(rng.integers(*shape.regions, endpoint=True)), shape.signals.get(task, "diffuse")
    # Every slide is a mix of common tissues, tinted by its organ, its site and itself.
    tissue = pattern("tissue", rows=TISSUE_KINDS)[rng.choice(TISSUE_KINDS, count, p=rng.dirichlet([2] * TISSUE_KINDS))]
    tint = 0.6 * pattern("organ", task) + 0.25 * pattern("site", site) + 0.35 * rng.standard_normal(shape.width)
    regions = 0.7 * tissue + tint + 0.6 * rng.standard_normal((count, shape.width))
    tumour, foci = pattern("class", task, label), None
    if shape.meanings:
        regions[rng.random(count) < 0.7] += shape.width**0.5 * shape.meanings[ClassName(task, label)]
    elif signal == "diffuse":
        regions[rng.random(count) < 0.7] += 0.25 * tumour
    elif signal == "foci":
        foci, artefacts = np.split(rng.permutation(count)[: 5 * (size := max(1, round(FOCUS_SHARE * count)))], [size])
        regions[foci] += 0.7 * tumour
        # Folds and debris stand out as much as the foci do, and say nothing about the class.
        regions[artefacts] += 1.2 * rng.standard_normal((len(artefacts), shape.width))
    if not shape.patches:
        return regions, None, foci
    patches = regions[:, None] + 0.6 * rng.standard_normal((count, shape.patches, shape.width))
    if signal == "patches":
        patches[rng.random((count, shape.patches)) < 0.25] += tumour
    return regions, patches, foci
