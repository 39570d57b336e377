"""A step must never wait for its device. Without a GPU, the `meta` device stands in: it has no values to wait for."""

import pytest
import torch
import torch._dynamo  # The meta device loads it, which fails while `torch.Generator` is replaced.

from fedslide.client.cohorts.cache import Cache
from fedslide.client.training import local
from fedslide.common.networks.descent import Descent
from fedslide.simulations.baselines.table import ALL_METHODS
from fedslide.simulations.synthetic.cohorts import Shape, generate_cohort
from helpers import CPU, KIDNEY, LUNG, QUICK, head_scores, load_cohort, new_federation, teach

TRAINED = ["fedslide", "adafgrad", "scda", "ewc", "gdumb", "er-ace", "agem", "derpp", "conslide", "fedprox"]
GPU, META = torch.device("cuda:0"), torch.device("meta")


@pytest.fixture(scope="module")
def patched(tmp_path_factory):
    shape = Shape(sites=["A"], patients=12, regions=(5, 8), width=16, patches=4)
    return load_cohort(generate_cohort(tmp_path_factory.mktemp("patched"), [LUNG, KIDNEY], shape))


@pytest.mark.parametrize("method", TRAINED)
def test_a_step_reads_nothing_back_and_mixes_no_devices(patched, method, monkeypatch):
    losses, generator = [], torch.Generator

    def one_step_on_meta(_, gradient, step, *__):
        losses.append(gradient(step))
        raise InterruptedError

    def train_on_meta(site, request):
        site.device = META
        data = site.load_training_set()
        with monkeypatch.context() as patch, pytest.raises(InterruptedError):
            patch.setattr(Descent, "take_step", one_step_on_meta)
            patch.setattr(torch, "Generator", lambda *_: generator())
            local.train_round(data, ALL_METHODS[method], request.weights, 1, 0)
        site.device = CPU

    train = local.Trainer.train
    monkeypatch.setattr(
        local.Trainer, "train", lambda site, r: (r.stage == 2 and train_on_meta(site, r)) or train(site, r)
    )
    teach(new_federation(method, rounds=1, min_steps=1), *patched)
    assert [gradient.device for gradient in losses] == [META]


def test_a_step_in_bfloat16_is_close_to_one_in_float32(patched, monkeypatch):
    gradients, take_step = [], Descent.take_step

    def recorded(descent, gradient, step, *rest):
        gradients.append(gradient(step))
        take_step(descent, lambda _: gradients[-1], step, *rest)

    monkeypatch.setattr(Descent, "take_step", recorded)
    for half in (False, True):
        monkeypatch.setattr("fedslide.common.networks.pace.SMALL_NETWORK", 0)
        monkeypatch.setattr("fedslide.common.networks.pace.has_bfloat16", lambda _, half=half: half)
        teach(new_federation(rounds=1, min_steps=1, bags_per_step=32), *patched, ["nsclc"])
    assert 0.99 < torch.cosine_similarity(*gradients, dim=0) < 1


@pytest.mark.gpu
@pytest.mark.parametrize("method", TRAINED)
def test_no_step_waits_for_the_gpu(patched, method, monkeypatch):
    take_step, steps = Descent.take_step, []

    def strict(*arguments):
        torch.cuda.set_sync_debug_mode("error" if steps else "default")  # The first step loads the kernels.
        try:
            steps.append(take_step(*arguments))
        finally:
            torch.cuda.set_sync_debug_mode("default")

    monkeypatch.setattr(Descent, "take_step", strict)
    assert teach(new_federation(method, device=GPU, **QUICK), *patched).release == 2
    assert len(steps) > 2


@pytest.mark.gpu
def test_bags_stay_on_the_gpu(patched):
    cache, path = Cache(), patched[0][0].path
    assert cache.resident_bag(path, GPU).patches.is_cuda
    assert cache.resident_bag(path, GPU) is cache.resident_bag(path, GPU)


@pytest.mark.gpu
def test_hit_learns_on_the_gpu(slides_and_spec):
    slides, spec = slides_and_spec
    model = teach(new_federation(device=GPU, rounds=4), slides, spec)
    answers = head_scores(model, (Cache().bag(slide.path) for slide in slides), GPU)["network"].argmax(1)
    assert sum(model.classes[n] == s.class_name for n, s in zip(answers, slides, strict=True)) > 0.7 * len(slides)
