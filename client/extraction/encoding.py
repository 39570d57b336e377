"""Regions' pixels to their features and their patches' features, on one or several devices."""

import queue
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import interpolate

from fedslide.client.extraction.runtimes import choose_runtime
from fedslide.common.encoders.recipe import Recipe
from fedslide.common.runtime.devices import sent, usable_cores

CPU_IMAGES, GPU_IMAGES = 8, 272
MAX_CPU_LANES = 8


class Encoded(NamedTuple):
    features: Tensor  # [regions, 1 + k*k, D], the region and then its patches, row by row
    runtime: str
    precision: str


def prepare(regions: Tensor, recipe: Recipe) -> Tensor:
    """`[B, side, side, 3]` bytes to normalised `[B * views, 3, S, S]`, on the device that they are on."""
    size, across = recipe.input_size, recipe.tiling.patches_across

    def resized(images: Tensor) -> Tensor:
        # PyTorch resizes bytes as Pillow does, and fast, but only on the CPU.
        images = images.permute(0, 3, 1, 2) if images.device.type == "cpu" else images.permute(0, 3, 1, 2).float()
        images = interpolate(images, (size, size), mode=recipe.encoder.resampling, antialias=True).clamp_(0, 255)
        return images.permute(0, 2, 3, 1).reshape(len(regions), -1, size, size, 3)

    views = [resized(regions)] if recipe.tiling.encodes_regions else []
    if across:
        side = regions.shape[1] // across
        views.append(
            resized(regions.view(-1, across, side, across, side, 3).transpose(2, 3).reshape(-1, side, side, 3))
        )
    mean, spread = 255 * sent(torch.tensor(recipe.encoder.normalisation), regions.device)
    return torch.cat(views, 1).flatten(0, 1).float().sub_(mean).div_(spread).permute(0, 3, 1, 2)


class Lanes:
    """Places where a chunk of regions can be encoded: two for each GPU, or one for each core or few cores of a CPU.

    Chunks side by side use cores better than one chunk across them all.
    On a GPU, one lane copies while the other computes.
    """

    def __init__(self, recipe: Recipe, devices: Sequence[torch.device], exact: bool) -> None:
        self.recipe, self._on_gpu = recipe, devices[0].type == "cuda"
        each = 2 if self._on_gpu else min(usable_cores(), MAX_CPU_LANES)
        self.count, self.threads = each * len(devices), 1 if self._on_gpu else usable_cores() // each
        images = GPU_IMAGES if self._on_gpu else CPU_IMAGES
        self.regions_at_once = max(1, images // (1 + recipe.tiling.patches_across**2))
        # ONNX Runtime's callers share one pool of threads, and are themselves part of it.
        runtimes = [choose_runtime(recipe, device, exact, each * (self.threads - 1) + 1) for device in devices]
        for device in devices if self._on_gpu else ():
            torch.cuda.synchronize(device)  # The lanes' streams would not wait for the weights.
        self._lanes = [
            (device, runtime, torch.cuda.Stream(device) if self._on_gpu else None)
            for _ in range(each)
            for device, runtime in zip(devices, runtimes, strict=True)
        ]
        self._free: queue.SimpleQueue[int] = queue.SimpleQueue()
        for index in range(self.count):
            self._free.put(index)

    def room_for(self, regions: int) -> Tensor:
        """In pinned memory where it is bound for a GPU."""
        side = self.recipe.tiling.pixels
        return torch.empty((regions, side, side, 3), dtype=torch.uint8, pin_memory=self._on_gpu)

    def encode(self, regions: Tensor) -> Encoded:
        index = self._free.get()
        device, runtime, stream = self._lanes[index]
        try:
            with torch.cuda.stream(stream):
                features = runtime(prepare(regions.to(device, non_blocking=True), self.recipe))
        finally:
            self._free.put(index)
        features = features.view(len(regions), -1, features.shape[1])
        if not self.recipe.tiling.encodes_regions:
            features = torch.cat([features.mean(1, keepdim=True), features], 1)
        return Encoded(features, runtime.name, runtime.precision)
