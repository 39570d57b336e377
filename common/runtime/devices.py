"""Choosing where tensors live."""

import logging
import os
from collections.abc import Iterable
from functools import cache
from itertools import accumulate
from pathlib import Path

import torch
from torch import Tensor

from fedslide.common.runtime.errors import InputError
from fedslide.common.runtime.gpu_fault import gpu_fault

# About four seconds' work for a core, which is what a GPU must save to repay its start.
MEGABYTES_FOR_A_GPU = 256


def choose_device(name: str) -> torch.device:
    """`auto` is the first GPU where there is one, and otherwise the CPU."""
    if name == "auto":
        if not torch.cuda.is_available():
            _say_why_not()
        return torch.device("cuda" if torch.cuda.is_available() else "cpu")
    kind, _, index = name.partition(":")
    if name != "cpu" and (kind != "cuda" or not (index or "0").isdecimal()):
        raise InputError(f"Unknown device {name!r}. Use auto, cpu, cuda or cuda:N.")
    if kind == "cuda" and int(index or 0) >= torch.cuda.device_count():
        raise InputError(
            f"There is no device {name!r}: PyTorch sees {torch.cuda.device_count()} GPUs. "
            + (gpu_fault() or "Use --device cpu.")
        )
    return torch.device(name)


def suited_to(name: str, files: Iterable[str | Path]) -> str:
    """`auto` is the CPU for files so small in all that a GPU would take longer to start than it saves."""
    if name != "auto" or not torch.cuda.is_available():
        return name
    sizes = accumulate(path.stat().st_size for path in map(Path, files) if path.is_file())
    return name if any(size >= MEGABYTES_FOR_A_GPU * 2**20 for size in sizes) else "cpu"


@cache
def _say_why_not() -> None:
    if fault := gpu_fault():
        logging.getLogger(__name__).warning("%s", fault)


def usable_cores() -> int:
    """The cores that this process may use, which under a scheduler are fewer than the machine's."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def choose_devices(names: str) -> list[torch.device]:
    """One device, or several GPUs as in `cuda:0,cuda:1`."""
    devices = list(dict.fromkeys(choose_device(name.strip()) for name in names.split(",")))
    if len(devices) > 1 and any(device.type != "cuda" for device in devices):
        raise InputError(f"--device {names} mixes kinds of device. Give cpu, or GPUs as in cuda:0,cuda:1.")
    return devices


def all_devices(names: str) -> list[torch.device]:
    """As `choose_devices`, but `auto` is every GPU."""
    every_gpu = ",".join(f"cuda:{index}" for index in range(torch.cuda.device_count()))
    return choose_devices(every_gpu if names == "auto" and every_gpu else names)


def sent(tensor: Tensor, device: torch.device) -> Tensor:
    """The tensor on the device. A plain copy to a GPU would wait for all the work queued there."""
    return (
        tensor.pin_memory().to(device, non_blocking=True)
        if device.type == "cuda" and tensor.is_cpu
        else tensor.to(device)
    )


def received(tensor: Tensor) -> Tensor:
    """The tensor on the CPU. A plain copy from a GPU would keep a core busy for as long as it waits."""
    copy = tensor.to("cpu", non_blocking=tensor.is_cuda)
    if tensor.is_cuda:
        torch.cuda.current_stream(tensor.device).record_event(torch.cuda.Event(blocking=True)).synchronize()
    return copy


@cache
def has_bfloat16(device: torch.device) -> bool:
    """In hardware. Elsewhere it is emulated, and slower than fp32."""
    if device.type == "cuda":
        return torch.cuda.get_device_capability(device) >= (8, 0)
    return device.type == "cpu" and any(map(torch.cpu.get_capabilities().get, ("avx512_bf16", "amx_bf16")))
