"""Patient-disjoint splits."""

from collections.abc import Sequence

from fedslide.client.cohorts.slide import Slide, grouped
from fedslide.common.seeds import derive_seed

FOLDS = 5


def deal(slides: Sequence[Slide], hands: int, *seed: str | int) -> dict[str, int]:
    """Each patient's hand, dealt in turn within each class and site, so that the hands are stratified."""

    def stratum(item: tuple[str, list[Slide]]) -> tuple[object, ...]:
        patient, own = item
        return *min((slide.task, slide.label, slide.site or "") for slide in own), derive_seed(*seed, patient)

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
