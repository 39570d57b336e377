import pytest
import torch

from fedslide.common.bags import Bag, Stack, in_groups
from fedslide.common.encoders.feature_spec import FeatureSpec
from fedslide.common.networks.classifier import Architecture, Pass
from fedslide.common.networks.hit import HIT, Layer
from fedslide.common.networks.inference import run_network
from fedslide.common.networks.table import architecture_for
from fedslide.common.tasks.task import ClassName
from helpers import CPU

CLASSES = [ClassName("t", label) for label in "abc"]


def network(patches=16):
    hit = HIT(Architecture(features=12, patches=patches, width=8), 0)
    hit.grow(CLASSES[:2], seed=0)
    return hit


def bag(regions, patches=16):
    return Bag(torch.randn(regions, 12), torch.randn(regions, patches, 12) if patches else None)


@pytest.mark.parametrize(("features", "width"), [(192, 96), (768, 384), (1536, 384), (150, 74), (5, 32)])
def test_default_width(features, width):
    assert architecture_for("hit", FeatureSpec(width=features)).width == width


def test_a_layer_is_pytorchs_pre_norm_transformer_layer():
    ours = Layer(8)
    theirs = torch.nn.TransformerEncoderLayer(8, 2, 16, 0.0, "gelu", batch_first=True, norm_first=True)
    theirs.self_attn.in_proj_weight.data = torch.cat([ours.query.weight, ours.key_value.weight])
    theirs.self_attn.in_proj_bias.data = torch.cat([ours.query.bias, torch.zeros(16)])
    theirs.self_attn.out_proj, theirs.linear1, theirs.linear2 = ours.merge, ours.mlp[1], ours.mlp[3]
    tokens = torch.randn(2, 5, 8)
    torch.testing.assert_close(ours(tokens), theirs(tokens))
    torch.testing.assert_close(ours(tokens, leading=2), theirs(tokens)[:, :2])


@pytest.mark.parametrize("side", [2, 4, 6])
def test_patch_windows_are_a_convolution(side):
    branch = network(side * side).patch_branch
    tokens, linear = torch.randn(3, side * side, 8), branch.convolutions[0][0]
    kernel = linear.weight.view(8, branch.kernel, branch.kernel, 8).permute(0, 3, 1, 2)
    expected = torch.nn.functional.conv2d(tokens.view(3, side, side, 8).permute(0, 3, 1, 2), kernel, linear.bias)
    torch.testing.assert_close(linear(branch._windows(tokens)), expected.flatten(2).mT)


def test_stacking_changes_no_bags_answer():
    hit, bags = network(), [bag(7), bag(1), bag(4, patches=0), bag(3)]
    alone = torch.cat([hit(Stack.of([one], CPU)).logits for one in bags])
    torch.testing.assert_close(run_network(hit, bags).logits, alone)


def test_the_order_of_regions_does_not_matter():
    hit, one = network(), bag(6)
    logits = run_network(hit, [one, one.select(torch.randperm(6))]).logits
    torch.testing.assert_close(logits[0], logits[1])


def test_labels_train_both_branches():
    hit = network()
    hit(Stack.of([bag(3)], CPU)).logits[0, 0].backward()
    assert [name for name, parameter in hit.named_parameters() if not parameter.grad.any()] == []


def test_growing_keeps_old_logits_and_seeds_rows_by_name():
    hit, other, bags = network(), HIT(Architecture(features=12, patches=0, width=8), 0), [bag(3)]
    before = run_network(hit, bags).logits
    hit.grow(CLASSES[2:], seed=0)
    other.grow(CLASSES[::-1], seed=0)
    torch.testing.assert_close(run_network(hit, bags).logits[:, :2], before)
    assert torch.equal(hit.head_weight, other.head_weight.flip(0))


def test_a_huge_bag_is_stacked_alone():
    assert [len(group) for group in in_groups([bag(2, 0), bag(2, 0), bag(200_000, 0), bag(2, 0)])] == [2, 1, 1]


def gradients(hit, loss):
    found = torch.autograd.grad(loss, list(hit.parameters()), materialize_grads=True, retain_graph=True)
    return dict(zip(dict(hit.named_parameters()), found, strict=True))


def test_tracing_some_regions_gives_the_same_answer_and_on_average_the_same_gradient():
    hit, one = network(), bag(12)
    whole = hit(Stack.of([one], CPU)).logits
    turns = [
        hit(Stack.of([one.select(torch.arange(12).roll(n))], CPU), Pass(traced_share=1 / 3)).logits for n in (0, 4, 8)
    ]
    torch.testing.assert_close(turns[1], whole)
    exact, name = gradients(hit, whole[0, 0]), "patch_branch.embed.weight"
    assert not torch.allclose(gradients(hit, turns[0][0, 0])[name], exact[name], atol=1e-4)
    torch.testing.assert_close(gradients(hit, sum(turns)[0, 0] / 3), exact)


def test_in_conslides_pass_only_the_cross_scale_loss_trains_the_patch_branch():
    hit, bags = network(), [bag(3), bag(3, patches=0)]
    output = hit(Stack.of(bags, CPU), Pass(asynchronous=True))
    torch.testing.assert_close(output.logits, hit(Stack.of(bags, CPU)).logits)
    assert output.mismatch[0] > 0 == output.mismatch[1]
    for loss, trains_it in ((output.logits[0, 0], False), (output.mismatch[0], True)):
        branch = [part.any() for name, part in gradients(hit, loss).items() if name.startswith("patch_branch")]
        assert set(map(bool, branch)) == {trains_it}


def test_a_long_bag_attends_in_parts_and_every_region_still_counts(monkeypatch):
    torch.manual_seed(0)
    hit = HIT(Architecture(features=8, patches=0, width=32), 2)
    torch.nn.init.normal_(hit.head_weight)
    rows = torch.randn(2500, 8) + 1
    in_parts = run_network(hit, [Bag(rows), Bag(rows[:9])]).logits
    assert torch.equal(in_parts[0], run_network(hit, [Bag(rows)]).logits[0])
    rows.requires_grad_()
    assert torch.autograd.grad(hit(Stack(rows[None])).logits.sum(), rows)[0].any(1).all()
    monkeypatch.setattr("fedslide.common.bags.LONG_BAG", 2500)
    exact = run_network(hit, [Bag(rows)]).logits[0]
    assert 0 < (in_parts[0] - exact).norm() < 0.025 * exact.norm()
