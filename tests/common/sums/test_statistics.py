import pytest
import torch

from fedslide.common.bags import scale_rows
from fedslide.common.heads import moments as summing
from fedslide.common.heads.closed_form import ClosedFormHead
from fedslide.common.heads.moments import Moments
from fedslide.common.settings import Settings
from fedslide.common.sums.scatter import Scatter
from fedslide.common.sums.sketch import check_directions, sketch, sketch_matrix
from fedslide.common.sums.statistics import BatchStatistics
from fedslide.common.tasks.task import ClassName


def dense(scatter):
    return scatter.directions.T @ scatter.directions + scatter.remainder * torch.eye(scatter.directions.shape[1])


def test_sketch_by_hand():
    regions, matrix = torch.tensor([[4.0, -1], [4, 3]]), torch.eye(2)
    torch.testing.assert_close(sketch(regions, matrix), torch.tensor([16.0, 4.5]) ** 0.2)


@pytest.mark.parametrize("width", [3, 192, 2560])
def test_the_sketch_matrix_has_unit_columns(width):
    torch.testing.assert_close((torch.eye(width) @ sketch_matrix(width, 0)).norm(dim=0), torch.ones(4096))


@pytest.mark.parametrize("width", [1000, 1024, 5000])
def test_a_factored_sketch_compares_bags_as_a_dense_one_does(width):
    generator = torch.Generator().manual_seed(0)
    # A few features hold most of the variance, as in real ones.
    spreads = torch.rand(width, generator=generator) ** 8
    bags = scale_rows(
        (torch.randn(30, 1, width, generator=generator) * torch.linspace(0, 2, 30)[:, None, None] + 1) * spreads
    )
    factored = sketch_matrix(width, 0)
    check_directions(factored, width)
    gaussian = torch.nn.functional.normalize(torch.randn(width, 4096, generator=generator), dim=0)
    ours, theirs = (torch.pdist(sketch(bags, matrix)) for matrix in (factored, gaussian))
    assert (ours / theirs - 1).abs().max() < 0.1
    with pytest.raises(ValueError, match="unit length"):
        check_directions(factored.replace(rotation=2 * factored.rotation), width)


def test_a_large_scatter_is_cut_nearly_as_an_exact_solver_would():
    generator = torch.Generator().manual_seed(0)
    residuals = torch.randn(900, 700, generator=generator) / torch.arange(1, 701) ** 0.7
    found = Scatter.cut(residuals, 10, 900)
    values = torch.linalg.svdvals(residuals)[:10].flip(0)
    torch.testing.assert_close(found.directions.norm(dim=1), values, rtol=0.01, atol=0)
    assert dense(found).trace() == pytest.approx(float(residuals.square().sum()), rel=1e-4)
    torch.testing.assert_close(Scatter.cut(residuals.flip(0), 10, 900).directions, found.directions, atol=1e-2, rtol=0)


@pytest.mark.parametrize("padding", [0, 4])
def test_cut_keeps_the_leading_direction_and_the_trace(padding):
    residuals = torch.cat([torch.tensor([[0.0, -3, 0], [1, 0, 0]]), torch.zeros(padding, 3)])
    scatter = Scatter.cut(residuals, rank=1, count=2)
    torch.testing.assert_close(scatter.directions, torch.tensor([[0.0, 3, 0]]))
    assert scatter.remainder == pytest.approx(1 / 3)
    assert Scatter.cut(residuals, rank=0, count=2).remainder == pytest.approx(10 / 3)


def test_a_total_is_exact_and_small():
    parts = [Scatter.cut(torch.randn(9, 4), 3, 9) for _ in range(5)]
    total = Scatter.total(parts)
    assert total.directions.shape == (4, 4)
    torch.testing.assert_close(dense(total), sum(map(dense, parts)), atol=1e-4, rtol=1e-4)


def test_draws_have_the_scatters_covariance():
    scatter = Scatter(directions=torch.tensor([[2.0, 2, 0]]), remainder=1, count=4)
    drawn = scatter.draw(100_000, torch.Generator().manual_seed(0))
    torch.testing.assert_close(drawn.T.cov(), dense(scatter) / 4, atol=0.02, rtol=0)


def test_the_head_from_two_sites_is_the_discriminant_of_their_pooled_patients(monkeypatch):
    monkeypatch.setattr(summing, "simulated_directions", lambda *_: torch.zeros(0, 5))
    points = torch.randn(2, 2, 10, 5, generator=torch.Generator().manual_seed(0))  # site, class, patient, feature
    points[1] += 2
    batches = []
    for site in points:
        means, scatter = site.mean(1), Scatter.cut((site - site.mean(1, keepdim=True)).flatten(0, 1), 5, 20)
        both = {"sketch_means": means, "slide_means": means, "sketch_scatter": scatter, "slide_scatter": scatter}
        batches.append(
            BatchStatistics(
                task="t", labels=("a", "b"), patients=(10, 10), region_scatter=scatter, patch_variance=None, **both
            )
        )
    plain = Settings(shrinkage=0.1, site_scatter_weight=1, new_site_allowance=0)
    classes = [ClassName("t", "a"), ClassName("t", "b")]
    monkeypatch.setattr(summing, "MOST_ROUGHNESS", 1)
    head = ClosedFormHead.solve(torch.eye(5), summing.sum_moments(["North", "South"], batches, classes, None, plain))
    # Both classes come equally from two sites, and from one if both batches are North's.
    for sites, allowance in ((["North", "South"], 0.1), (["North", "North"], 0.2)):
        assert summing.sum_moments(sites, batches, classes, None, Settings()).allowances.tolist() == pytest.approx(
            [allowance] * 2
        )

    by_class = points.transpose(0, 1).flatten(1, 2)
    means = by_class.mean(1)
    residuals = (by_class - means[:, None]).flatten(0, 1)
    covariance = residuals.T @ residuals / 40
    covariance += 0.1 * covariance.trace() / 5 * torch.eye(5)
    queries = torch.randn(7, 5)
    expected = torch.distributions.MultivariateNormal(means, covariance).log_prob(queries[:, None])
    torch.testing.assert_close(
        (summing.SCALE * head.scores(queries)).log_softmax(1), expected.log_softmax(1), atol=1e-4, rtol=1e-4
    )


def test_a_margin_is_capped_and_noise_on_a_mean_costs_its_class_nothing():
    generator, scatter = (
        torch.Generator().manual_seed(0),
        Scatter(directions=torch.zeros(0, 4000), remainder=1, count=1),
    )
    means = 0.5 * torch.randn(2, 4000, generator=generator)
    clean = Moments(means=means, scatter=scatter, shrinkage=0, allowances=torch.zeros(2))
    capped = ClosedFormHead.solve(torch.eye(1), clean.replace(greatest_margin=9)).scores(means)
    assert float(capped[0, 0] - capped[0, 1]) == pytest.approx(9 / summing.SCALE, rel=1e-3)
    noisy = clean.replace(means=means + torch.tensor([[0.5], [0]]) * torch.randn(4000, generator=generator))
    halfway = means.mean(0, keepdim=True)
    plain, corrected = (
        float(ClosedFormHead.solve(torch.eye(1), noisy.replace(noise=noise)).scores(halfway).diff())
        for noise in (None, torch.tensor([0.25, 0]))
    )
    assert plain > 400 / summing.SCALE and abs(corrected) < 50 / summing.SCALE


def test_an_allowance_moves_the_boundary_by_its_share_of_the_gap():
    scatter = Scatter(directions=torch.zeros(0, 1), remainder=1, count=1)
    moments = Moments(
        means=torch.tensor([[0.0], [10]]), scatter=scatter, shrinkage=0, allowances=torch.tensor([0.25, 0.1])
    )
    scores = ClosedFormHead.solve(torch.eye(1), moments).scores(torch.tensor([[6.4], [6.6]]))
    assert scores.argmax(1).tolist() == [0, 1]
