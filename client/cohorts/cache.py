"""Keeps recently used bags in memory, up to a budget, so that memory does not grow with the cohort."""

import os
from collections.abc import Callable, Hashable
from pathlib import Path
from typing import Protocol, TypeVar, cast

import torch
from cachetools import LRUCache

from fedslide.client.cohorts.bag_files import read_bag
from fedslide.common.bags import Bag
from fedslide.common.errors import InputError


class Sized(Protocol):
    @property
    def numbers(self) -> int: ...


S = TypeVar("S", bound=Sized)


class Cache:
    def __init__(self, megabytes: int | None = None) -> None:
        budget = str(megabytes or os.environ.get("FEDSLIDE_MEMORY_MB", 1024))
        if not budget.isdecimal():
            raise InputError(f"FEDSLIDE_MEMORY_MB is {budget!r}. Set it to a whole number of megabytes.")
        self._on_gpus: dict[torch.device, Cache] = {}
        self._held: LRUCache[Hashable, Sized] = LRUCache(int(budget) << 20, getsizeof=lambda held: 4 * held.numbers)

    @property
    def bytes_held(self) -> int:
        return int(self._held.currsize)

    def fetch(self, key: Hashable, load: Callable[[], S]) -> S:
        if (held := self._held.get(key)) is None:
            held = load()
            if 4 * held.numbers <= self._held.maxsize:
                self._held[key] = held
        return cast(S, held)

    def forget(self, key: Hashable) -> None:
        self._held.pop(key, None)

    def bag(self, path: str) -> Bag:
        return self.fetch(path, lambda: read_bag(Path(path))[0])

    def resident_bag(self, path: str, device: torch.device) -> Bag:
        """The bag on the device. On a GPU, bags stay in up to half of the memory that was free."""
        if device.type != "cuda":
            return self.bag(path).to(device)
        if device not in self._on_gpus:
            self._on_gpus[device] = Cache(torch.cuda.mem_get_info(device)[0] >> 21)
        return self._on_gpus[device].fetch(path, lambda: self.bag(path).to(device))
