"""The paper's Figures 2 and 3, as SVG."""

import io
from collections.abc import Mapping, Sequence
from typing import Any

import matplotlib
import numpy as np
from matplotlib.figure import Figure
from numpy.typing import NDArray
from sklearn.manifold import TSNE

from fedslide.client.cohorts.slide import Slide
from fedslide.simulations.centres.findings import ALL, Findings

MOST_POINTS = 2000
# Users' names are never read as mathematics, and the same figure gives the same file.
STYLE: Any = {
    "text.parse_math": False,
    "svg.hashsalt": "fedslide",
    "axes.spines.top": False,
    "axes.spines.right": False,
}


def _svg(figure: Figure, synthetic: bool) -> bytes:
    if synthetic:
        figure.suptitle("Synthetic data")
    buffer = io.BytesIO()
    figure.savefig(buffer, format="svg", metadata={"Date": None})
    return buffer.getvalue()


@matplotlib.rc_context(STYLE)
def few_shot_figure(findings: Findings) -> bytes:
    columns = min(len(findings.centres), 3)
    rows = -(-len(findings.centres) // columns)
    figure = Figure((4.8 * columns, 3.6 * rows), layout="constrained")
    everything = next(row for row in findings.transfer if (row.method, row.trained_on) == ("scda, pooled", ALL))
    for index, centre in enumerate(findings.centres, 1):
        axes = figure.add_subplot(
            rows, columns, index, title=f"New centre: {centre}", xlabel="Slides a class", ylabel="bACC"
        )
        for field, label in (("at_new_centre", "At the new centre"), ("at_the_others", "At the others")):
            points = [
                (p.shots, getattr(p, field)) for p in findings.few_shot if p.new_centre == centre and getattr(p, field)
            ]
            means, spreads = ([summary(scores) for _, scores in points] for summary in (np.mean, np.std))
            axes.errorbar([shots for shots, _ in points], means, spreads, marker="o", capsize=3, label=label)
        if (ceiling := everything.bacc[centre]) is not None:
            axes.axhline(ceiling, linestyle=":", label="At the new centre, with all its slides")
        axes.legend(fontsize="small", frameon=False)
    return _svg(figure, findings.synthetic)


@matplotlib.rc_context(STYLE)
def embedding_figure(slides: Sequence[Slide], embeddings: Mapping[str, NDArray[np.float32]], synthetic: bool) -> bytes:
    shown = slice(None, None, len(slides) // MOST_POINTS + 1)
    groupings = {
        "centre": [str(slide.site) for slide in slides[shown]],
        "class": [str(s.class_name) for s in slides[shown]],
    }
    figure = Figure((4.2 * len(embeddings) + 2, 8), layout="constrained")
    for column, (name, points) in enumerate(embeddings.items(), 1):
        placed = TSNE(perplexity=min(30, (len(points[shown]) - 1) / 3), random_state=0).fit_transform(points[shown])
        for row, (grouping, values) in enumerate(groupings.items()):
            axes = figure.add_subplot(
                2, len(embeddings), row * len(embeddings) + column, title=f"{name}, by {grouping}"
            )
            names = sorted(set(values))
            colours = matplotlib.colormaps["tab10" if len(names) <= 10 else "tab20"]
            groups = (placed[np.array(values) == value] for value in names)
            dots = [
                axes.scatter(group[:, 0], group[:, 1], s=9, color=colours(n % 20)) for n, group in enumerate(groups)
            ]
            axes.set(xticks=[], yticks=[])
            if column == len(embeddings):
                axes.legend(dots[:20], names[:20], loc="center left", bbox_to_anchor=(1, 0.5), frameon=False)
    return _svg(figure, synthetic)
