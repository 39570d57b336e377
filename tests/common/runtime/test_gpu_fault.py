"""On a mock of a machine's device files."""

import pytest
import torch

from fedslide.common.runtime import gpu_fault


@pytest.mark.parametrize(
    ("cuda", "files", "cause"),
    [
        ("13.0", [], None),
        (None, ["dev/nvidia0"], "built without CUDA"),
        ("13.0", ["dev/nvidia0"], "driver is not loaded"),
        ("13.0", ["proc/driver/nvidia/version"], "nvidia-modprobe"),
        ("13.0", ["proc/driver/nvidia/version", "dev/nvidia-uvm"], "too old. Update the driver for CUDA 13.0"),
    ],
)
def test_an_unusable_gpu_has_its_cause_named(tmp_path, monkeypatch, cuda, files, cause):
    def too_old():
        raise RuntimeError("The driver is too old. Please update it.")

    for name in files:
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).touch()
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.setattr(gpu_fault, "ROOT", tmp_path)
    monkeypatch.setattr(torch.version, "cuda", cuda)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.cuda, "init", too_old)
    assert cause in gpu_fault.gpu_fault() if cause else gpu_fault.gpu_fault() is None
