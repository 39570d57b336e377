"""Finding a site whose statistics are of other features than the rest's."""

from collections.abc import Iterable, Mapping

import torch
from torch.nn.functional import normalize

from fedslide.common.sums.batches import BatchName
from fedslide.common.sums.statistics import BatchStatistics

AGREEMENT = 0.6


def outliers(batches: Mapping[BatchName, BatchStatistics], judged: Iterable[BatchName]) -> dict[BatchName, str]:
    """The batches that have nothing in common with other sites' of their task, which agree among themselves.

    A stain turns features a little. Another encoder, or features in another order, turn them all the way.
    """
    found, centres = {}, {name: normalize(batch.slide_means.mean(0), dim=0) for name, batch in batches.items()}
    for name in judged:
        others = [
            other for other, batch in batches.items() if other.site != name.site and batch.task == batches[name].task
        ]
        if len({other.site for other in others}) >= 2:
            theirs = torch.stack([centres[other] for other in others])
            among = ((theirs @ theirs.T).sum() - len(theirs)) / (len(theirs) * (len(theirs) - 1))
            if among > AGREEMENT and (theirs @ centres[name]).max() < among / 4:
                found[name] = (
                    f"have nothing in common with other sites' for {batches[name].task}, as if from another encoder"
                )
    return found
