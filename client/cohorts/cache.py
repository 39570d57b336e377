"""Keeps recently used bags in memory, up to a budget, so that memory does not grow with the cohort."""

import os
from collections.abc import Callable, Hashable, Sequence
from functools import cached_property
from pathlib import Path
from typing import Protocol, TypeVar, cast

import numpy as np
import torch
from cachetools import LRUCache
from numpy.typing import NDArray

from fedslide.client.cohorts.bag_files import Choose, count_regions, read_bag, read_rows
from fedslide.common.bags import Bag
from fedslide.common.runtime.devices import sent
from fedslide.common.runtime.errors import InputError

# Reading a smaller file whole costs no more than reading some of its rows.
LARGE_FILE_BYTES = 4 << 20


class Sized(Protocol):
    @property
    def numbers(self) -> int: ...


S = TypeVar("S", bound=Sized)


class Cache:
    def __init__(self, megabytes: int | None = None, gpu_users: int = 1) -> None:
        """`gpu_users` processes share a GPU's memory."""
        self._gpu_users = gpu_users
        budget = str(megabytes or os.environ.get("FEDSLIDE_MEMORY_MB", 1024))
        if not budget.isdecimal():
            raise InputError(f"FEDSLIDE_MEMORY_MB is {budget!r}. Set it to a whole number of megabytes.")
        self._on_gpus: dict[torch.device, Cache] = {}
        self._held: LRUCache[Hashable, Sized] = LRUCache(int(budget) << 20, getsizeof=lambda held: 4 * held.numbers)

    @cached_property
    def results(self) -> "Cache":
        """For what was computed from bags. It is small and dear, so bags must not push it out."""
        return Cache(max(1, int(self._held.maxsize) >> 23))

    @property
    def bytes_held(self) -> int:
        return int(self._held.currsize)

    def fetch(self, key: Hashable, load: Callable[[], S]) -> S:
        if (held := self._held.get(key)) is None:
            held = load()
            if 4 * held.numbers <= self._held.maxsize:
                self._held[key] = held
        return cast(S, held)

    def get(self, key: Hashable, kind: type[S]) -> S | None:
        return cast(S | None, self._held.get(key))

    def length(self, path: str) -> int:
        return len(cast(Bag, self._held[path])) if path in self._held else count_regions(Path(path))

    def samples(self, paths: Sequence[str], choose: Choose, device: torch.device) -> list[Bag]:
        """Equally many rows of each bag, on the device. Their indices go there together."""
        found = [self._with_rows(path, choose, device) for path in paths]
        indices = sent(torch.from_numpy(np.array([rows for _, rows in found])), device)
        return [bag.select(rows) for (bag, _), rows in zip(found, indices, strict=True)]

    def _with_rows(self, path: str, choose: Choose, device: torch.device) -> tuple[Bag, NDArray[np.int64]]:
        """A large bag that would push others out stays on the disk."""
        held = self._on(device)._held
        if (
            path not in held
            and path not in self._held
            and Path(path).stat().st_size > max(LARGE_FILE_BYTES, (held.maxsize - held.currsize) / 2)
        ):
            return (bag := read_rows(Path(path), choose).to(device)), np.arange(len(bag))
        return (bag := self.resident_bag(path, device)), choose(len(bag))

    def forget(self, key: Hashable) -> None:
        self._held.pop(key, None)

    def bag(self, path: str) -> Bag:
        return self.fetch(path, lambda: read_bag(Path(path)).bag)

    def resident_bag(self, path: str, device: torch.device) -> Bag:
        if device.type != "cuda":
            return self.bag(path).to(device)
        return self._on(device).fetch(path, lambda: self.bag(path).to(device))

    def _on(self, device: torch.device) -> "Cache":
        """On a GPU, bags stay in up to half of the memory that was free."""
        if device.type == "cuda" and device not in self._on_gpus:
            self._on_gpus[device] = Cache(max(1, torch.cuda.mem_get_info(device)[0] // self._gpu_users >> 21))
        return self._on_gpus.get(device, self)
