"""Each command gives on a GPU what it gives on the CPU. A pretend GPU catches mixed devices where there is none."""

import json

import numpy as np
import pytest
import torch

import fedslide
from fedslide.common.model import Model
from fedslide.common.runtime import devices
from fedslide.simulations.synthetic.cohorts import Shape, generate_cohort
from helpers import KIDNEY, LUNG, QUICK, read_csv, site_cohort
from pretend_gpu import PRETEND, Generator, PretendGPU, WrongDeviceError


@pytest.fixture(params=["pretend", pytest.param("cuda", marks=pytest.mark.gpu)])
def on_both(request, monkeypatch):
    """Runs `command(device)` on the CPU, and then on the other device."""

    def run(command):
        expected = command("cpu")
        if request.param == "cuda":
            before = torch.cuda.memory_stats().get("allocation.all.allocated", 0)
            found = command("cuda")
            assert torch.cuda.memory_stats()["allocation.all.allocated"] > before
            return found, expected
        with monkeypatch.context() as patch, PretendGPU() as gpu:
            patch.setattr(devices, "choose_device", lambda _: PRETEND)
            patch.setattr(torch, "Generator", Generator)
            found = command("pretend")
        assert gpu.operations > 10
        return found, expected

    return run


def probabilities(answers):
    return np.array([list(answer.probabilities.values()) for answer in answers])


def test_the_pretend_gpu_is_as_strict_as_a_real_one():
    with PretendGPU():
        there = torch.ones(3).to(PRETEND)[1:] * 2
        assert (there.device, there.cpu().device.type) == (PRETEND, "cpu")
        for mistake in (lambda: there + torch.ones(2), lambda: there.normal_(generator=Generator()), there.numpy):
            with pytest.raises(WrongDeviceError):
                mistake()


def test_predict_and_its_heatmaps(on_both, model_file, tmp_path):
    shape = Shape(sites=["A"], patients=1, regions=(1100, 1200), width=32, with_coordinates=True)
    bags = generate_cohort(tmp_path / "cohort", [LUNG], shape) / "features"

    def predicted(device):
        answers = fedslide.predict(model_file, bags, tmp_path / device, device=device)
        drawn = (json.loads(file.read_text()) for file in sorted((tmp_path / device).glob("heatmaps/*/*.geojson")))
        return probabilities(answers), [
            region["properties"]["measurements"] for each in drawn for region in each["features"]
        ]

    (found, relevance), (expected, expected_relevance) = on_both(predicted)
    np.testing.assert_allclose(found, expected, atol=1e-4)
    assert len(relevance) > 2000
    assert relevance == [pytest.approx(region, rel=0.02, abs=1e-6) for region in expected_relevance]


def test_evaluate(on_both, model_file, cohort, tmp_path):
    data = site_cohort(cohort, tmp_path / "north", "North")
    found, expected = on_both(lambda device: fedslide.evaluate(model_file, data, tmp_path / device, device=device))
    assert found.overall.acc == expected.overall.acc


def test_adapt(on_both, model_file, cohort, tmp_path):
    data = site_cohort(cohort, tmp_path / "north", "North")

    def adapted(device):
        fedslide.adapt(model_file, data, tmp_path / f"{device}.safetensors", device=device)
        return tmp_path / f"{device}.safetensors"

    files = on_both(adapted)
    assert not torch.equal(*(Model.load(file).network.weights["embed.weight"] for file in (files[0], model_file)))
    # A GPU draws other noise in training.
    found, expected = (probabilities(fedslide.predict(file, data / "features", device="cpu")) for file in files)
    assert np.abs(found - expected).mean() < 0.02


@pytest.mark.parametrize(("epsilon", "width", "patches"), [(None, 16, 4), (8, 16, 0), (None, 800, 0)])
def test_simulate_with_its_sites_and_home_models(on_both, tmp_path, epsilon, width, patches):
    shape = Shape(sites=("A", "B"), patients=14, regions=(2, 4), width=width, patches=patches)
    data, settings = generate_cohort(tmp_path / "cohort", [LUNG, KIDNEY], shape), {**QUICK, "width": 32}

    def simulated(device):
        out = tmp_path / device
        fedslide.simulate(
            "auto", out, data=data, folds=[0], settings=settings, device=device, epsilon=epsilon, figures=False
        )
        return read_csv(out / "predictions.csv")

    found, expected = on_both(simulated)
    for column in ("predicted_label", "home_label"):
        assert np.mean([ours[column] == theirs[column] for ours, theirs in zip(found, expected, strict=True)]) > 0.85


def test_auto_leaves_small_work_to_the_cpu(tmp_path, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(devices, "MEGABYTES_FOR_A_GPU", 1)
    files = [tmp_path / "a.h5", tmp_path / "gone.h5", tmp_path / "b.h5"]
    for file in files[::2]:
        file.write_bytes(bytes(2**19))
    assert [devices.suited_to("auto", files[:count]) for count in (2, 3)] == ["cpu", "auto"]
    assert devices.suited_to("cuda", files[:1]) == "cuda"
