"""Running an encoder as fast as a device allows, without changing its features."""

import threading
import warnings
from itertools import count
from typing import Protocol

import torch
from torch import Tensor
from torch.nn import functional

from fedslide.common.encoders.loading import load_image_model
from fedslide.common.encoders.recipe import Recipe
from fedslide.common.output.progress import say
from fedslide.common.storage.files import cache_folder, written_aside

# 0.999 is the promise. The margin is for the images between two audits.
LEAST_COSINE = 0.9995
AUDIT_EVERY = 50
CPU_IMAGES_AT_ONCE = 6


class Runtime(Protocol):
    name: str

    @property
    def precision(self) -> str: ...

    def __call__(self, images: Tensor) -> Tensor:
        """Normalised `[B, 3, S, S]` on the runtime's device, to fp32 `[B, D]`."""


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


class TorchRuntime:
    """Uses `reduced` precision for as long as audits against fp32, on the slides' own images, agree."""

    name = "torch"

    def __init__(self, model: torch.nn.Module, device: torch.device, reduced: torch.dtype | None) -> None:
        self._model = model.to(device, memory_format=torch.channels_last)  # type: ignore[call-overload]
        self._device, self._reduced = device, reduced
        self._calls = count()
        self._auditing = threading.Lock()

    @property
    def precision(self) -> str:
        return {None: "fp32", torch.bfloat16: "bf16", torch.float16: "fp16"}[self._reduced]

    def __call__(self, images: Tensor) -> Tensor:
        with self._auditing:
            if self._reduced and next(self._calls) % AUDIT_EVERY == 0:
                exact = self._run(images, None)
                if not functional.cosine_similarity(self._run(images, self._reduced), exact).min() >= LEAST_COSINE:
                    say(f"This encoder's features in {self.precision} differ from those in fp32, so fp32 is used.")
                    self._reduced = None
                return exact
        features = self._run(images, self._reduced)
        return features if not self._reduced or features.isfinite().all() else self._run(images, None)

    def _run(self, images: Tensor, reduced: torch.dtype | None) -> Tensor:
        parts = images.split(CPU_IMAGES_AT_ONCE) if self._device.type == "cpu" else [images]
        with torch.inference_mode(), torch.autocast(self._device.type, reduced, enabled=reduced is not None):
            return torch.cat([self._model(part).float() for part in parts])


def choose_runtime(recipe: Recipe, device: torch.device, exact: bool, threads: int) -> Runtime:
    if device.type == "cpu" and recipe.encoder.family == "pooled":
        return OnnxRuntime(recipe, threads)
    capabilities = torch.cpu.get_capabilities()
    on_cpu = torch.bfloat16 if any(capabilities.get(name) for name in ("avx512_bf16", "amx_bf16")) else None
    reduced = None if exact else torch.float16 if device.type == "cuda" else on_cpu
    return TorchRuntime(load_image_model(recipe.encoder, recipe.folder), device, reduced)
