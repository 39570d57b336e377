"""The Gaussians that tell an unfamiliar slide. This is a pure function."""

from collections.abc import Sequence

import torch

from fedslide.common.release.familiarity import TaskShape
from fedslide.common.sums.scatter import Scatter
from fedslide.common.sums.statistics import BatchStatistics, class_shares, counts_of


def task_shape(batches: Sequence[BatchStatistics]) -> TaskShape:
    """From all the batches of one task. Its scatter is that of regions, of slides, and between the batches."""
    labels = [label for batch in batches for label in batch.labels]
    classes = sorted(set(labels))
    rows = torch.tensor([classes.index(label) for label in labels])
    counts = counts_of(batches).float()
    batch_means = torch.cat([batch.slide_means for batch in batches])
    means = class_shares(rows, counts) @ batch_means
    between = Scatter(directions=counts.sqrt()[:, None] * (batch_means - means[rows]), remainder=0, count=0)
    parts = [part for batch in batches for part in (batch.slide_scatter, batch.region_scatter.replace(count=0))]
    return TaskShape.of(batches[0].task, means, Scatter.total([*parts, between]))
