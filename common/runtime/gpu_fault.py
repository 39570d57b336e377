"""Why a machine's NVIDIA GPU goes unused. PyTorch is loaded only where there is one."""

import os
import warnings
from contextlib import suppress
from pathlib import Path

ROOT = Path("/")
NVIDIA, DISPLAY_CONTROLLER = "0x10de", "0x03"


def has_nvidia_gpu() -> bool:
    for device in ROOT.glob("sys/bus/pci/devices/*"):
        with suppress(OSError):
            vendor, kind = ((device / name).read_text() for name in ("vendor", "class"))
            if vendor.startswith(NVIDIA) and kind.startswith(DISPLAY_CONTROLLER):
                return True
    return any((ROOT / name).exists() for name in ("dev/nvidia0", "proc/driver/nvidia/version"))


def gpu_fault() -> str | None:
    """None if there is no GPU, if it works, or if it was hidden on purpose."""
    if os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1") or not has_nvidia_gpu():
        return None
    import torch

    with warnings.catch_warnings(action="ignore"):
        if torch.cuda.is_available():
            return None
    if not torch.version.cuda:
        cause = "this PyTorch is built without CUDA. Install a build for it"
    elif not (ROOT / "proc/driver/nvidia/version").exists():
        cause = "NVIDIA's driver is not loaded, or not passed to this container. Install or pass it"
    elif not (ROOT / "dev/nvidia-uvm").exists():
        cause = "/dev/nvidia-uvm does not exist. Run `nvidia-modprobe -u -c 0` as root, and start again"
    else:
        try:
            torch.cuda.init()
            reason = "no device"
        except RuntimeError as error:
            reason = str(error).partition(". ")[0]
        cause = f"{reason}. Update the driver for CUDA {torch.version.cuda}, or install PyTorch for an older CUDA"
    return f"There is an NVIDIA GPU, but it cannot be used: {cause}."
