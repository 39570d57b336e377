import pytest
import torch

from fedslide.common.bags import Bag
from fedslide.common.release.abstention import Thresholds
from fedslide.common.release.calibration import fit_thresholds
from fedslide.common.release.familiarity import SHRINKAGE, WITHIN_WEIGHT, TaskShape, distances
from fedslide.common.settings import Settings
from fedslide.common.sums.protocol import Subtotal
from fedslide.common.sums.scatter import Scatter
from fedslide.common.sums.validation import DISTANCE_EDGES, PROBABILITY_EDGES


def histogram(counts, edges):
    return torch.tensor([float(counts.get(edge, 0)) for edge in edges])


def tally(answers, right, distances):
    histograms = (
        histogram(answers, PROBABILITY_EDGES),
        histogram(right, PROBABILITY_EDGES),
        histogram(distances, DISTANCE_EDGES),
    )
    return Subtotal(patients=sum(answers.values()), total=torch.cat([*histograms, torch.zeros(2)]))


def test_thresholds_by_hand():
    # From 0.7 up, 76 of 80 are right. That less a standard error is 92.0%.
    # Of 100 patients and a new one, three may be called unfamiliar.
    sites = [tally({0.9: 60, 0.6: 20}, {0.9: 60, 0.6: 10}, {0: 78, 1: 2}), tally({0.7: 20}, {0.7: 16}, {0: 19, 0.5: 1})]
    assert fit_thresholds(sites, Settings(stated_accuracy=0.91), True) == Thresholds(
        least_probability=0.62, greatest_distance=0.55, stated_accuracy=0.91
    )
    assert fit_thresholds(sites, Settings(), True).least_probability == 0.72


def test_one_lucky_patient_does_not_set_the_threshold():
    sites = [tally({0.9: 200, 0.98: 1}, {0.9: 192, 0.98: 1}, {0: 201})]
    assert fit_thresholds(sites, Settings(), True).least_probability == 0.5


def test_thresholds_stay_safe_with_little_to_go_on():
    for patients, verdict in ((9, "uncertain"), (18, "uncertain"), (19, "ok")):
        perfect = fit_thresholds([tally({0.9: patients}, {0.9: patients}, {0: patients})], Settings(), True)
        assert (perfect.verdict(1.0, 0), perfect.greatest_distance) == (verdict, Thresholds().greatest_distance)
    assert fit_thresholds([tally({0.98: 50}, {0.98: 30}, {0: 50})], Settings(), True).verdict(1.0, 0) == "uncertain"


def test_a_shapes_distance_is_mahalanobis_and_about_zero_for_a_usual_slide():
    generator = torch.Generator().manual_seed(0)
    scatter = Scatter(directions=9 * torch.randn(5, 40, generator=generator), remainder=30, count=100)
    covariance = (scatter.directions.T @ scatter.directions + 30 * torch.eye(40)) / 100
    shape, slides = TaskShape.of("t", torch.zeros(1, 40), scatter), scatter.draw(2000, generator)
    inverse = torch.linalg.inv(covariance + SHRINKAGE * covariance.diag().mean() * torch.eye(40))
    found = distances([shape], map(Bag, slides[:, None]))[:, 0]
    assert (found - (slides @ inverse * slides).sum(1).log()).std() < 1e-3
    assert float(found.exp().mean()) == pytest.approx(1, abs=0.03)
    opposites = Bag(torch.stack([slides[0], -slides[0]]))
    assert float(distances([shape], [opposites]).exp()) == pytest.approx(
        WITHIN_WEIGHT * float(found[0].exp()), rel=1e-3
    )
