"""The kinds of sum. A site computes no other."""

from typing import Any

from fedslide.common.sums.checks import FusionSlopes, Sureness, Verdicts
from fedslide.common.sums.gradients import EmbeddingGradient, LinearGradient
from fedslide.common.sums.protocol import AnySum
from fedslide.common.sums.references import Distances, Embeddings, TaskDistances, TaskSpreads
from fedslide.common.sums.residuals import Products, Residuals
from fedslide.common.sums.statistics import CohortStatistics
from fedslide.common.sums.validation import FusionScores, Histograms
from fedslide.common.sums.weight_change import WeightChange

SUMS: dict[str, type[AnySum[Any]]] = {
    kind.kind: kind
    for kind in (
        *(CohortStatistics, WeightChange, Embeddings, Distances, FusionScores, Histograms),
        *(Residuals, Products, LinearGradient, EmbeddingGradient, TaskDistances, TaskSpreads),
        *(FusionSlopes, Sureness, Verdicts),
    )
}
