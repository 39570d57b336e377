from math import exp, log, sqrt

import pytest
import torch

from fedslide.common.bags import Stack
from fedslide.common.networks import losses
from fedslide.common.networks.classifier import Architecture
from fedslide.common.networks.hit import HIT
from fedslide.common.tasks.task import ClassName


def test_prototype_loss_by_hand():
    # Two classes and a negative. The regions' cosines with them are (1, 0, -1) and (0.6, 0.8, -0.6).
    prototypes = torch.tensor([[1.0, 0], [0, 1], [-1, 0]])
    regions = torch.tensor([[[2.0, 0], [3, 4]]])
    first = -log(exp(10) / (exp(10) + 1 + exp(-10)))
    second = -log(exp(6) / (exp(6) + exp(8) + exp(-6)))
    assert losses.prototype_loss(regions, torch.tensor([0]), prototypes) == pytest.approx((first + second) / 2)


def test_prototype_loss_gives_each_slide_its_own_label():
    regions = torch.tensor([[[1.0, 0], [1, 0]], [[0, 1], [0, 1]]])
    assert losses.prototype_loss(regions, torch.tensor([0, 1]), torch.eye(2)) < 1e-4


def test_self_similarity_loss_by_hand():
    # The two regions' cosine is 0 after alignment and 0.6 before: two of four entries differ by 0.6.
    aligned = torch.tensor([[[1.0, 0, 0], [0, 5, 0]]])
    regions = torch.tensor([[[1.0, 0], [3, 4]]])
    assert losses.self_similarity_loss(aligned, regions) == pytest.approx(2 * 0.36 / 4)


def test_gradient_distillation_by_hand_skips_rows_without_a_past():
    slides = torch.tensor([[1.0, 0], [1, 1], [5, 5]])
    references = torch.tensor([[0.0, 2], [3, 0], [0, 0]])
    assert losses.gradient_distillation_loss(slides, references) == pytest.approx((1 + 1 - 1 / sqrt(2)) / 2)


def test_supervised_contrastive_loss_by_hand():
    # Cosines: a.b = 0.6, a.c = 0, b.c = 0.8. Only a and b have a positive.
    slides = torch.tensor([[1.0, 0], [3, 4], [0, 2]])
    a = -log(exp(6) / (exp(6) + 1))
    b = -log(exp(6) / (exp(6) + exp(8)))
    assert losses.supervised_contrastive_loss(slides, torch.tensor([0, 0, 1])) == pytest.approx((a + b) / 2)


def test_supervised_contrastive_loss_averages_over_positives():
    assert losses.supervised_contrastive_loss(torch.ones(3, 2), torch.zeros(3)) == pytest.approx(log(2))
    assert losses.supervised_contrastive_loss(torch.eye(3), torch.arange(3)) == 0


def test_ppgd_shortcut_equals_autograd():
    network = HIT(Architecture(features=8, patches=4, width=6), 0)
    network.grow([ClassName("t", label) for label in "abc"], seed=0)
    output = network(Stack(torch.randn(1, 5, 8), torch.randn(1, 5, 4, 8)))
    (gradient,) = torch.autograd.grad(output.logits[0, 1], network.head_weight, create_graph=True)
    torch.testing.assert_close(gradient[1], output.slides[0])
    assert not gradient[[0, 2]].any()

    # The loss pulls on the network in the same way through either.
    past = torch.randn(1, 6)
    by_autograd = 1 - torch.cosine_similarity(gradient[1:2], past).sum()
    by_shortcut = losses.gradient_distillation_loss(output.slides, past)
    pulls = [
        torch.autograd.grad(loss, network.embed.weight, retain_graph=True)[0] for loss in (by_autograd, by_shortcut)
    ]
    assert pulls[0].any()
    torch.testing.assert_close(*pulls)
