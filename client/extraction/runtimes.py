"""Running an encoder as fast as a device allows, without changing its features."""

import threading
import warnings
from contextlib import nullcontext
from copy import deepcopy
from itertools import count
from typing import NamedTuple, Protocol

import torch
from torch import Tensor
from torch.nn.functional import cosine_similarity

from fedslide.common.encoders.loading import load_image_model
from fedslide.common.encoders.recipe import Recipe
from fedslide.common.output.progress import say
from fedslide.common.runtime.devices import has_bfloat16, received
from fedslide.common.storage.files import cache_folder, written_aside

# 0.999 is the promise. The margin is for the images between two audits.
LEAST_COSINE = 0.9995
AUDIT_EVERY, AUDITED = 25, 8
CPU_IMAGES_AT_ONCE = 6


class Runtime(Protocol):
    name: str

    @property
    def precision(self) -> str: ...

    def __call__(self, images: Tensor) -> Tensor:
        """Normalised `[B, 3, S, S]` on the runtime's device, to fp32 `[B, D]` on the CPU."""


class OnnxRuntime:
    """For convolutional networks on a CPU, where its fused, blocked kernels beat PyTorch's."""

    name, precision = "onnxruntime", "fp32"

    def __init__(self, recipe: Recipe, threads: int) -> None:
        import onnxruntime

        # Kept on disk, so that later runs need not import transformers at all.
        path = cache_folder("onnx") / f"{recipe.origin.weights_hash}-{recipe.input_size}.onnx"
        if not path.exists():
            model = load_image_model(recipe.encoder, recipe.folder)
            example = torch.zeros(1, 3, recipe.input_size, recipe.input_size)
            with written_aside(path) as aside, warnings.catch_warnings(action="ignore"):
                torch.onnx.export(
                    model, (example,), aside, dynamo=False, input_names=["x"], dynamic_axes={"x": {0: "n"}}
                )
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = threads
        self._session = onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
        # One full-sized image's activations fit the processor's cache, and several do not.
        self._at_once = max(1, 224**2 // recipe.input_size**2)

    def __call__(self, images: Tensor) -> Tensor:
        parts = (self._session.run(None, {"x": part.contiguous().numpy()})[0] for part in images.split(self._at_once))
        return torch.cat([torch.from_numpy(part) for part in parts])


class _Way(NamedTuple):
    model: torch.nn.Module
    weights: torch.dtype
    products: torch.dtype


class TorchRuntime:
    """Uses `reduced` precision for as long as audits against fp32, on the slides' own images, agree.

    It tries the whole model in that precision, and then only the matrix products.
    """

    name = "torch"

    def __init__(self, model: torch.nn.Module, device: torch.device, reduced: torch.dtype | None) -> None:
        model = model.to(device, memory_format=torch.channels_last)  # type: ignore[call-overload]
        self._exact = _Way(model, torch.float32, torch.float32)
        faster = (
            [_Way(deepcopy(model).to(reduced), reduced, reduced), self._exact._replace(products=reduced)]
            if reduced
            else []
        )
        self._ways, self._device = [*faster, self._exact], device
        self._trusted: _Way | None = None
        self._calls, self._dropping = count(), threading.Lock()

    @property
    def precision(self) -> str:
        return {torch.float32: "fp32", torch.bfloat16: "bf16", torch.float16: "fp16"}[self._ways[0].products]

    def __call__(self, images: Tensor) -> Tensor:
        """An audit takes a few of a batch's images, and other lanes do not wait for it."""
        way = self._ways[0]
        try:
            features = self._run(images, way)
        except RuntimeError:
            if way.weights == torch.float32:
                raise
            self._drop(way)  # Some models make fp32 tensors of their own.
            return self(images)
        if way is self._exact:
            return features
        is_finite = bool(features.isfinite().all())
        if way is not self._trusted or next(self._calls) % AUDIT_EVERY == 0:
            # An odd stride comes upon regions and patches alike.
            sample = slice(0, None, len(images) // (AUDITED if way is self._trusted else 4 * AUDITED) | 1)
            if cosine_similarity(features[sample], self._run(images[sample], self._exact)).min() >= LEAST_COSINE:
                self._trusted = way
            else:
                self._drop(way)
                return self(images)
        return features if is_finite else self._run(images, self._exact)

    def _drop(self, way: _Way) -> None:
        with self._dropping:
            if way is self._ways[0]:
                if len(self._ways) == 2:
                    say(f"This encoder's features in {self.precision} differ from those in fp32, so fp32 is used.")
                del self._ways[0]

    def _run(self, images: Tensor, way: _Way) -> Tensor:
        parts = images.split(CPU_IMAGES_AT_ONCE) if self._device.type == "cpu" else [images]
        is_mixed = way.products != way.weights
        with torch.inference_mode(), torch.autocast(self._device.type, way.products) if is_mixed else nullcontext():
            return received(torch.cat([way.model(part.to(way.weights)).float() for part in parts]))


def choose_runtime(recipe: Recipe, device: torch.device, exact: bool, threads: int) -> Runtime:
    if device.type == "cpu" and recipe.encoder.family == "pooled":
        return OnnxRuntime(recipe, threads)
    reduced = torch.float16 if device.type == "cuda" else torch.bfloat16 if has_bfloat16(device) else None
    return TorchRuntime(load_image_model(recipe.encoder, recipe.folder), device, None if exact else reduced)
