"""Federated, lifelong learning on pathology whole-slide images."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from fedslide.common.runtime.errors import InputError

if TYPE_CHECKING:
    from fedslide.client.answers.adapt import adapt
    from fedslide.client.answers.predict import predict
    from fedslide.client.evaluation.evaluate import evaluate
    from fedslide.client.extraction.extract import extract
    from fedslide.simulations.simulate import simulate

__all__ = ["InputError", "adapt", "evaluate", "extract", "predict", "simulate"]

# These load PyTorch, so they are imported on first use.
_HOMES = {
    "adapt": "fedslide.client.answers.adapt",
    "evaluate": "fedslide.client.evaluation.evaluate",
    "extract": "fedslide.client.extraction.extract",
    "predict": "fedslide.client.answers.predict",
    "simulate": "fedslide.simulations.simulate",
}


def __getattr__(name: str) -> Any:
    if name == "__version__":
        return import_module("importlib.metadata").version("fedslide")
    if name not in _HOMES:
        raise AttributeError(f"module 'fedslide' has no attribute {name!r}")
    return getattr(import_module(_HOMES[name]), name)
