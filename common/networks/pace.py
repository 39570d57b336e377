"""The threads and the precision that suit a network's size."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext

import torch

from fedslide.common.networks.classifier import Architecture
from fedslide.common.networks.table import class_of
from fedslide.common.runtime.devices import has_bfloat16

SMALL_NETWORK = 140**2


def is_small(architecture: Architecture) -> bool:
    """Its time goes on starting operations, more than on their arithmetic."""
    return (
        class_of(architecture.kind).needs_only_the_mean
        or architecture.width**2 * (1 + architecture.patches) <= SMALL_NETWORK
    )


@contextmanager
def threads_for(architecture: Architecture) -> Iterator[None]:
    """A small network gains nothing from threads, and on one thread its result does not depend on the core count."""
    before = torch.get_num_threads()
    torch.set_num_threads(1 if is_small(architecture) else before)
    try:
        yield
    finally:
        torch.set_num_threads(before)


def training_precision(architecture: Architecture, device: torch.device) -> AbstractContextManager[object]:
    """For the forward pass. In a small network the casts would cost more than they save."""
    is_reduced = has_bfloat16(device) and not is_small(architecture)
    return torch.autocast(device.type, torch.bfloat16) if is_reduced else nullcontext()
