"""Patient-disjoint splits: into folds, into the paper's random draws, and into sites."""

from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from fedslide.client.cohorts.slide import Slide, grouped
from fedslide.common.runtime.seeds import derive_seed
from fedslide.common.tasks.task import ClassName

FOLDS = 5
Ratios = tuple[float, float, float]
"""Training, validation and test."""
USUAL_RATIOS = (80, 10, 10)


def deal(slides: Sequence[Slide], hands: int, *seed: str | int) -> dict[str, int]:
    """Each patient's hand, dealt in turn within each class and site, so that the hands are stratified."""

    def stratum(item: tuple[str, list[Slide]]) -> tuple[object, ...]:
        patient, own = item
        return *min((*slide.class_name.key, slide.site or "") for slide in own), derive_seed(*seed, patient)

    patients = sorted(grouped(slides, "patient").items(), key=stratum)
    return {patient: index % hands for index, (patient, _) in enumerate(patients)}


def with_folds(slides: Sequence[Slide], seed: int) -> list[Slide]:
    folds = deal(slides, FOLDS, seed, "folds")
    return [slide.replace(fold=folds[slide.patient]) for slide in slides]


def split(slides: Sequence[Slide], fold: int, tuning: bool, seed: int) -> tuple[list[Slide], list[Slide]]:
    """The slides to learn from and to score on. For tuning, both come from the training folds."""
    training = [slide for slide in slides if slide.fold != fold]
    if not tuning:
        return training, [slide for slide in slides if slide.fold == fold]
    hands = deal(training, FOLDS, seed, "tuning", fold)
    return [s for s in training if hands[s.patient]], [s for s in training if not hands[s.patient]]


def _shuffled_classes(slides: Sequence[Slide], *seed: str | int) -> Iterator[tuple[ClassName, list[str]]]:
    """Each class's patients in random order. A patient with several classes goes with the first."""
    by_class: dict[ClassName, list[str]] = {}
    for patient, own in grouped(slides, "patient").items():
        by_class.setdefault(min((slide.class_name for slide in own), key=lambda name: name.key), []).append(patient)
    for name, patients in sorted(by_class.items(), key=lambda item: item[0].key):
        yield name, sorted(patients, key=lambda patient: derive_seed(*seed, patient))


def _cut(patients: Sequence[str], shares: Sequence[float]) -> dict[str, int]:
    positions = (np.arange(len(patients)) + 0.5) / len(patients)
    return dict(zip(patients, np.searchsorted(np.cumsum(shares) / sum(shares), positions).tolist(), strict=True))


def draw(
    slides: Sequence[Slide], number: int, ratios: Mapping[str, Ratios], tuning: bool, seed: int
) -> tuple[list[Slide], list[Slide]]:
    """The slides to learn from and to score on, in one random split of each class. Tuning scores on validation."""
    part: dict[str, int] = {}
    for name, patients in _shuffled_classes(slides, seed, "draw", number):
        part |= _cut(patients, ratios.get(name.task, USUAL_RATIOS))
    training, validation, test = ([slide for slide in slides if part[slide.patient] == n] for n in range(3))
    if tuning:
        return training, validation
    return [slide.replace(validation=part[slide.patient] == 1) for slide in (*training, *validation)], test


def with_sites(slides: Sequence[Slide], sites: int, skew: float, seed: int) -> list[Slide]:
    """Deal each class's patients to sites, in shares from a Dirichlet distribution of concentration `1 / skew`."""
    home: dict[str, int] = {}
    for name, patients in _shuffled_classes(slides, seed, "sites"):
        rng = np.random.default_rng(derive_seed(seed, "shares", *name.key))
        shares = rng.dirichlet([1 / skew] * sites).tolist() if skew else [1] * sites
        order = rng.permutation(sites).tolist()  # Or the same sites would get the odd patients of every class.
        home |= {patient: order[index] for patient, index in _cut(patients, shares).items()}
    return [slide.replace(site=f"site{home[slide.patient] + 1}") for slide in slides]
