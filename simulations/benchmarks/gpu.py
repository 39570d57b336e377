"""The figures for a GPU: extraction, training at the paper's size, and a whole study.

    python -m fedslide.simulations.benchmarks.gpu [resnet50] [vit-l] [training] [--study COHORT]

The slides are synthetic, and the encoders have random weights, so nothing is downloaded. `--study` times the command
`fedslide simulate tcga6` on all of a cohort's folds.
"""

import json
import subprocess
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

import torch

from fedslide.common.encoders.loading import load_image_model, quiet_transformers
from fedslide.common.encoders.recipe import Recipe
from fedslide.common.encoders.table import IMAGENET
from fedslide.common.runtime.devices import choose_device, usable_cores
from fedslide.simulations.benchmarks import training
from fedslide.simulations.benchmarks.extraction import PYRAMIDS, make_slide, our_rate, rate
from fedslide.simulations.benchmarks.harness import parser_for

VIT_L = {"hidden_size": 1024, "num_hidden_layers": 24, "num_attention_heads": 16, "intermediate_size": 4096}
# Each encoder's kind and shape in transformers, and the slides that keep a fast GPU busy for ten seconds or more.
ENCODERS = {"resnet50": ("resnet", {}, 24), "vit-l": ("vit", VIT_L, 12)}
SIDE, BATCHES = 40_000, (128, 256, 512)


def random_encoder(folder: Path, kind: str, **shape: object) -> Recipe:
    transformers = quiet_transformers()
    transformers.AutoModel.from_config(transformers.AutoConfig.for_model(kind, **shape)).save_pretrained(folder)
    preparation = dict(zip(("image_mean", "image_std"), IMAGENET, strict=True))
    (folder / "preprocessor_config.json").write_text(json.dumps(preparation))
    return Recipe.choose(str(folder))


@torch.inference_mode()
def rate_alone(recipe: Recipe, device: torch.device) -> float:
    """Images a second, wholly in fp16, on images that are on the GPU already, at the best of several batch sizes."""
    model = load_image_model(recipe.encoder, recipe.folder).half()
    model = model.to(device, memory_format=torch.channels_last)  # type: ignore[call-overload]
    images = torch.randn(4 * max(BATCHES), 224, 224, 3, device=device).half().permute(0, 3, 1, 2)

    def run(size: int) -> int:
        return len(torch.cat([model(part) for part in images.split(size)]).cpu())

    return max(rate(partial(run, size)) for size in BATCHES for _ in range(3))


def compare_extraction(names: list[str], device: torch.device, scratch: Path) -> None:
    slide = make_slide(scratch / "slide.svs", SIDE, 0.47 * SIDE, PYRAMIDS["without one"], seed=0)
    for name in names:
        kind, shape, count = ENCODERS[name]
        recipe = random_encoder(scratch / name, kind, **shape)
        ours, alone = our_rate([slide] * count, slide, recipe, device, scratch), rate_alone(recipe, device)
        print(f"{name}: {ours:,.0f} images a second, {ours / alone:.0%} of the encoder alone ({alone:,.0f})")


def main() -> None:
    parser = parser_for(__doc__)
    parser.add_argument("parts", nargs="*", default=[*ENCODERS, "training"])
    parser.add_argument("--study", metavar="COHORT")
    arguments, device = parser.parse_args(), choose_device("cuda")
    print(f"{torch.cuda.get_device_name(device)}, {usable_cores()} cores, torch {torch.__version__}")
    with tempfile.TemporaryDirectory() as folder:
        if arguments.study:
            command = ["simulate", "tcga6", "--data", arguments.study, "--out", f"{folder}/study", "--device", "cuda"]
            started = time.perf_counter()
            subprocess.run([sys.executable, "-m", "fedslide", *command], check=True)
            print(f"All folds: {time.perf_counter() - started:.0f} s")
        if names := [name for name in arguments.parts if name in ENCODERS]:
            compare_extraction(names, device, Path(folder))
    if "training" in arguments.parts:
        training.compare(device)


if __name__ == "__main__":
    main()
