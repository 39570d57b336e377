"""Summing the batches' statistics into what the discriminant is solved from. These are pure functions."""

from collections.abc import Sequence

import torch
from torch import Tensor

from fedslide.common.bags import scale_rows
from fedslide.common.runtime.seeds import derive_seed
from fedslide.common.settings import Settings
from fedslide.common.storage.tensor_records import TensorRecord
from fedslide.common.sums.scatter import Scatter
from fedslide.common.sums.sketch import Directions, sketch
from fedslide.common.sums.statistics import BatchStatistics, class_shares, counts_of, labels_of
from fedslide.common.tasks.task import ClassName

# The discriminant treats thousands of related features as evidence apart, so its scores are on a larger scale.
SCALE = 8
MOST_STAND_INS, REGIONS_OF_A_STAND_IN, MOST_DIRECTIONS = 1024, 12, 256
# The stand-ins give directions to most of what the sites' scatters leave as an even remainder.
REMAINDER_KEPT = 0.2
# Slides vary in the ways that other tasks' slides and regions do, more than in all ways alike.
BORROWED_SHARE = 0.7
# Few patients and many features make any classes look far apart. Unchecked, the head would drown HIT out, and an
# uncalibrated release would be sure of its mistakes.
GREATEST_LOG_ODDS = 6
# With fewer patients than this for each feature, the scatter is rough, and is shrunk up to so many times further.
PATIENTS_TO_A_FEATURE, MOST_ROUGHNESS = 10, 40


class Moments(TensorRecord):
    means: Tensor  # [classes, 4096]
    scatter: Scatter  # of patients about their class, within and between sites
    shrinkage: float
    allowances: Tensor  # [classes], as shares of the squared distance to the nearest other class
    noise: Tensor | None = None  # [classes], the variance of the noise on each entry of a class's mean
    priors: Tensor | None = None  # [classes], added to the scores
    gain: float = 1
    """Of the scores, to make up for what more shrinkage takes from them."""
    greatest_margin: float | None = None
    """Scores are scaled down until a typical class's mean leads its nearest rival by no more."""


def sum_moments(
    sites: Sequence[str],
    batches: Sequence[BatchStatistics],
    classes: Sequence[ClassName],
    matrix: Directions,
    settings: Settings,
) -> Moments:
    """`sites` has each batch's. Everything rests on sums over batches, so their order changes nothing but rounding."""
    labels = labels_of(batches, classes)
    owners = torch.tensor([sites.index(site) for site, batch in zip(sites, batches, strict=True) for _ in batch.labels])
    counts = counts_of(batches).double()
    shares, patients = class_shares(labels, counts), labels.bincount(counts)
    batch_means = torch.cat([batch.sketch_means for batch in batches]).double()
    means = shares @ batch_means
    between = ((settings.site_scatter_weight * counts).sqrt()[:, None] * (batch_means - means[labels])).float()
    slide_means = (shares @ torch.cat([batch.slide_means for batch in batches]).double()).float()
    simulated = simulated_directions(batches, classes, slide_means, patients.tolist(), matrix)
    extra = Scatter(directions=torch.cat([between, simulated]), remainder=0, count=0)
    scatter = Scatter.total([*(batch.sketch_scatter for batch in batches), extra])
    same_site_chance = shares.new_zeros(len(classes), len(sites)).index_add_(1, owners, shares).square().sum(1)
    noise = torch.tensor([b.mean_noise**2 * b.sketch_scatter.mean_variance / n for b in batches for n in b.patients])
    roughness = (PATIENTS_TO_A_FEATURE * slide_means.shape[1] / float(counts.sum())) ** 2
    shrinkage = settings.shrinkage * min(max(1, roughness), MOST_ROUGHNESS)
    return Moments(
        means=means.float(),
        scatter=scatter.replace(remainder=REMAINDER_KEPT * scatter.remainder),
        shrinkage=shrinkage,
        gain=(1 + shrinkage) / (1 + settings.shrinkage),
        allowances=(settings.new_site_allowance * same_site_chance).float(),
        noise=shares.square().float() @ noise,
        priors=(settings.prior_strength * SCALE * patients.log()).float(),
        greatest_margin=GREATEST_LOG_ODDS * SCALE,
    )


def simulated_directions(
    batches: Sequence[BatchStatistics],
    classes: Sequence[ClassName],
    slide_means: Tensor,
    patients: Sequence[float],
    matrix: Directions,
) -> Tensor:
    """The within-class scatter of stand-ins' sketches.

    The sketch is a known function of a bag, so most of how sketches vary follows from a few directions of how bags
    vary. Sites can then keep nearly all of their scatter, which is what gives their patients away.
    """
    share, found = min(0.5, MOST_STAND_INS / sum(patients)), []
    known = Scatter.total([part for batch in batches for part in (batch.slide_scatter, batch.region_scatter)]).leading(
        MOST_DIRECTIONS
    )
    for task in sorted({name.task for name in classes}):
        own = [batch for batch in batches if batch.task == task]
        slides = _shaped_like(known, Scatter.total([batch.slide_scatter for batch in own]).leading(MOST_DIRECTIONS))
        regions = Scatter.total([batch.region_scatter for batch in own]).leading(MOST_DIRECTIONS)
        length = REGIONS_OF_A_STAND_IN if regions.mean_variance else 1  # Slide embeddings are bags of one row.
        for name, mean, count in zip(classes, slide_means, patients, strict=True):
            if name.task == task:
                generator = torch.Generator().manual_seed(derive_seed("scatter", *name.key))
                draws = max(2, int(share * count))
                centres = mean + slides.draw(draws, generator)
                offsets = regions.draw(draws * length, generator).view(draws, length, -1)
                sketches = torch.cat(
                    [sketch(bags, matrix) for bags in scale_rows(centres[:, None] + offsets).split(64)]
                )
                found.append((sketches - sketches.mean(0)) * (count / (draws - 1)) ** 0.5)
    return torch.cat(found)


def _shaped_like(known: Scatter, scatter: Scatter) -> Scatter:
    """The scatter, with most of its even remainder spread over the known directions."""
    if not (total := float(known.directions.square().sum())):
        return scatter
    borrowed = known.directions * (BORROWED_SHARE * scatter.remainder * known.directions.shape[1] / total) ** 0.5
    return scatter.replace(
        directions=torch.cat([scatter.directions, borrowed]), remainder=(1 - BORROWED_SHARE) * scatter.remainder
    )
