"""Confusion, reliability, and accuracy against coverage, side by side."""

from collections.abc import Sequence

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from fedslide.client.evaluation.measures import Cases
from fedslide.common.output.figures import STYLE, draw_confusion, to_svg
from fedslide.common.questions.scores import accuracy_by_coverage, reliability


def confusion(cases: Cases, classes: int) -> np.ndarray:
    return np.bincount(cases.truth * classes + cases.answer, minlength=classes**2).reshape(classes, classes)


def _panels(classes: int, letters: int) -> tuple[Figure, list[Axes]]:
    """Placed in inches. An automatic layout would draw each figure three times, and there is one for every site."""
    side, margin = max(2.4, 0.2 * classes), 0.6 + 0.075 * letters
    width, height = margin + side + 7.4, margin + side + 0.7
    figure = Figure((width, height))
    figure.set_layout_engine("none")
    places = ((margin, side), (margin + side + 0.9, 2.7), (margin + side + 4.5, 2.7))
    return figure, [
        figure.add_axes((left / width, margin / height, wide / width, side / height)) for left, wide in places
    ]


@matplotlib.rc_context(STYLE)
def draw_group(cases: Cases, classes: Sequence[str], synthetic: bool) -> bytes:
    truths, shown = np.unique(cases.truth), np.union1d(cases.truth, cases.answer)
    figure, (matrix, diagram, curve) = _panels(len(shown), max(len(classes[n]) for n in shown))
    counts = confusion(cases, len(classes))[np.ix_(truths, shown)]
    draw_confusion(matrix, counts, [classes[n] for n in truths], [classes[n] for n in shown])
    matrix.set_title("Confusion")

    bins = reliability(cases.sureness, cases.right)
    diagram.plot([0, 1], [0, 1], ":", color="grey")
    diagram.plot([part.sureness for part in bins], [part.accuracy for part in bins], "o-")
    for part in bins:
        diagram.annotate(
            str(part.slides),
            (part.sureness, part.accuracy),
            (0, 6),
            textcoords="offset points",
            ha="center",
            fontsize=7,
        )
    diagram.set(
        title="Reliability, with slides in each bin", xlabel="Probability", ylabel="Share right", ylim=(-0.03, 1.08)
    )

    accuracy = accuracy_by_coverage(cases.sureness, cases.right)
    curve.plot(100 * np.arange(1, len(accuracy) + 1) / len(accuracy), accuracy, label="The surest slides")
    if (answered := cases.verdict == "ok").any():
        curve.plot(100 * answered.mean(), 100 * cases.right[answered].mean(), "o", label="Those marked ok")
    curve.set(title="Accuracy against coverage", xlabel="Slides answered, %", ylabel="ACC", xlim=(0, 103))
    curve.legend(loc="lower left")
    return to_svg(figure, synthetic)
