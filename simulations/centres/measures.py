"""Scores and samples that are particular to centres."""

from collections.abc import Collection, Sequence

import numpy as np
from numpy.typing import NDArray

from fedslide.client.cohorts.slide import Slide, grouped
from fedslide.common.questions.scores import balanced_accuracy
from fedslide.common.runtime.seeds import derive_seed
from fedslide.simulations.results import Prediction


def bacc_at(centres: Collection[str], test: Sequence[Slide], predictions: Sequence[Prediction]) -> float | None:
    own = [answer for slide, answer in zip(test, predictions, strict=True) if slide.site in centres]
    truth = np.array([f"{answer.task}/{answer.label}" for answer in own])
    predicted = np.array([f"{answer.predicted_task}/{answer.predicted_label}" for answer in own])
    return balanced_accuracy(predicted, truth) if own else None


def draw_shots(slides: Sequence[Slide], shots: int, seed: int) -> list[Slide]:
    """Up to `shots` slides of each class, each of another patient. A larger draw holds the smaller ones."""
    drawn = []
    for of_task in grouped(slides, "task").values():
        for of_class in grouped(of_task, "label").values():
            # A validation patient would be drawn and then not trained on.
            patients = [own[0] for own in grouped(of_class, "patient").values() if not own[0].is_validation(seed)]
            drawn += sorted(patients, key=lambda slide: derive_seed(seed, "shots", slide.patient))[:shots]
    return drawn


def centre_detection(slides: Sequence[Slide], embeddings: NDArray[np.float32], fold: int) -> float | None:
    """The percentage of test slides whose centre a linear probe gets right, with every (class, centre) weighed alike.

    Only classes at several centres count, so that knowing the class gives nothing away. With two centres, 50 is chance.
    """
    from sklearn.linear_model import LogisticRegression
    from sklearn.pipeline import make_pipeline
    from sklearn.preprocessing import StandardScaler

    classes, centres = np.array([str(s.class_name) for s in slides]), np.array([s.site for s in slides])
    is_test = np.array([slide.fold == fold for slide in slides])

    def weights(part: NDArray[np.bool_]) -> NDArray[np.float64]:
        found = np.zeros(len(slides))
        for name in np.unique(classes[part]):
            holders = np.unique(centres[part & (classes == name)])
            for centre in holders if len(holders) > 1 else ():
                cell = part & (classes == name) & (centres == centre)
                found[cell] = 1 / cell.sum()
        return found

    training, testing = weights(~is_test), weights(is_test)
    if not (training.any() and testing.any()):
        return None
    probe, used = make_pipeline(StandardScaler(), LogisticRegression(C=0.1, max_iter=1000)), training > 0
    probe.fit(embeddings[used], centres[used], logisticregression__sample_weight=training[used] / training[used].mean())
    return 100 * float(probe.score(embeddings, centres, sample_weight=testing))
