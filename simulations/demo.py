"""The demo."""

from pathlib import Path

from fedslide.simulations.results import Results
from fedslide.simulations.simulate import simulate


def run_demo(out: Path, device: str) -> Results:
    return simulate("tcga6", out, methods=["fedslide", "finetune"], folds=[0], device=device)
