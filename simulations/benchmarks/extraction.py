"""Extraction against the usual way, side by side on synthetic slides.

    python -m fedslide.simulations.benchmarks.extraction [--lazyslide PYTHON] [--device cuda]

The baseline is what CLAM and TRIDENT do: a `read_region` for each patch, PIL resizing, a DataLoader and an eager
model. It is given our patches' coordinates for nothing, while our time includes finding the tissue.
"""

import json
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

import numpy as np
import openslide
import torch
from PIL import Image
from torch.utils.data import DataLoader, Dataset

from fedslide.client.extraction.bag_folder import BagFolder, Source
from fedslide.client.extraction.pipeline import Pipeline
from fedslide.client.extraction.readers import ReaderProcesses, Readers
from fedslide.client.slides.layout import lay_out
from fedslide.client.slides.regions import Order
from fedslide.client.slides.scan import Scan
from fedslide.common.encoders.loading import load_image_model
from fedslide.common.encoders.recipe import Recipe
from fedslide.common.encoders.tilings import TILINGS
from fedslide.common.runtime.devices import choose_device, usable_cores
from fedslide.common.runtime.threads import overlapped
from fedslide.simulations.benchmarks.harness import parser_for
from fedslide.simulations.synthetic.slides import Look, Stain, draw_texture, tissue_painter, write_slide

MPP = 0.5
PYRAMIDS = {"with a 10x level": (1, 2, 8, 32), "without one": (1, 4, 16)}
BASELINE_BATCH = 64


def make_slide(path: Path, side: int, radius: float, downsamples: tuple[int, ...], seed: int) -> Path:
    rng = np.random.default_rng(seed)
    texture = draw_texture(Look(lumen=20, lumina_per_mm2=40), Stain(), MPP, rng)
    # Sides that the downsamples do not divide, as on real slides.
    size = side + 2 * int(rng.integers(50)) + 1, side + 2 * int(rng.integers(50)) + 1
    return write_slide(path, tissue_painter(texture, [(side / 2, side / 2, radius, radius)]), size, MPP, downsamples)


class Patches(Dataset[torch.Tensor]):
    def __init__(self, path: Path, recipe: Recipe | None = None) -> None:
        self.path, self.recipe, self.side = path, recipe, round(256 / MPP)
        with Scan(path) as scan:
            boxes = [region.box for region in lay_out(scan, TILINGS["regions"]).regions]
        self.corners = [
            (int(b.x) + x * self.side, int(b.y) + y * self.side) for b in boxes for y in range(4) for x in range(4)
        ]
        self.slide: openslide.OpenSlide | None = None

    def __len__(self) -> int:
        return len(self.corners)

    def read(self, index: int) -> Image.Image:
        self.slide = self.slide or openslide.OpenSlide(self.path)
        level = self.slide.get_best_level_for_downsample(1.05 / MPP)
        side = round(self.side / self.slide.level_downsamples[level])
        return self.slide.read_region(self.corners[index], level, (side, side)).convert("RGB").resize((256, 256))

    def __getitem__(self, index: int) -> torch.Tensor:
        assert self.recipe is not None
        mean, spread = torch.tensor(self.recipe.encoder.normalisation)[:, :, None, None]
        image = torch.from_numpy(np.array(self.read(index).resize((224, 224), Image.Resampling.BILINEAR)))
        return image.permute(2, 0, 1).contiguous().div(255).sub(mean).div(spread)


def rate(work: Callable[[], int], clock: Callable[[], float] = time.perf_counter) -> float:
    started = clock()
    return work() / (clock() - started)


def compare_reading(path: Path) -> str:
    patches = Patches(path)
    with Scan(path) as scan:
        layout = lay_out(scan, TILINGS["regions"])
        ours = rate(
            lambda: sum(layout.read(region).size // (3 * 256**2) for region in layout.regions), time.process_time
        )
    theirs = rate(lambda: sum(1 for _ in map(patches.read, range(len(patches)))), time.process_time)
    return f"{ours:.0f} against {theirs:.0f} patches a CPU second: {ours / theirs:.1f}x"


def compare_readers(path: Path) -> str:
    """The processes that feed a GPU, and the threads that feed a CPU."""
    found = []
    with Scan(path) as scan:
        layout = lay_out(scan, TILINGS["regions"])
        orders = [Order(path, None, "", [layout.cutting(region)], None) for region in layout.regions] * 4

        def read(readers: Readers) -> int:
            def one(order: Order) -> int:
                return 17 * sum(readers.read(order, scan, np.empty((1, 1024, 1024, 3), np.uint8)))

            return sum(overlapped(one, orders, readers.count))

        for name, kind in (("processes", ReaderProcesses), ("threads", Readers)):
            one, two = (max(rate(partial(read, readers)) for _ in range(3)) for readers in map(kind, (1, 2)))
            found.append(f"two {name} {two:.0f} images a second, one {one:.0f}: {two / one:.2f}x")
    return "; ".join(found)


def our_rate(paths: Sequence[Path], warm_up: Path, recipe: Recipe, device: torch.device, scratch: Path) -> float:
    pipeline = Pipeline(recipe, BagFolder(scratch / recipe.digest, recipe.origin), [device])
    pipeline.run([Source("warm-up", warm_up)])
    sources = [Source(f"timed-{number}", path) for number, path in enumerate(paths)]
    return rate(lambda: 17 * sum(outcome.regions for outcome in pipeline.run(sources)))


@torch.inference_mode()
def baseline_and_bare_rates(path: Path, recipe: Recipe, device: torch.device) -> tuple[float, float]:
    """Images a second for the baseline, and for the eager model alone at the best of several batch sizes."""
    model = load_image_model(recipe.encoder, recipe.folder).to(device)
    images = torch.randn(BASELINE_BATCH, 3, 224, 224, device=device)
    model(images[:8])
    bare = max(rate(lambda n=n: sum(len(model(part).cpu()) for part in images.split(n))) for n in (4, 16, 64))  # type: ignore[misc]
    loader = DataLoader(
        Patches(path, recipe), BASELINE_BATCH, num_workers=min(usable_cores(), 8), pin_memory=device.type == "cuda"
    )
    return rate(lambda: sum(len(model(batch.to(device)).cpu()) for batch in loader)), bare


def peak_megabytes(path: Path, out: Path) -> float:
    # The child reports its own high-water mark, because getrusage would count this process's too.
    script = (
        "import sys, fedslide; fedslide.extract(*sys.argv[1:], encoder='resnet50', input_size=32);"
        "print(open('/proc/self/status').read().split('VmHWM:')[1].split()[0])"
    )
    return int(subprocess.check_output([sys.executable, "-c", script, path, out])) / 1024


def main() -> None:
    parser = parser_for(__doc__)
    parser.add_argument("parts", nargs="*", default=["reading", "readers", "resnet50", "dinov2-small", "memory"])
    parser.add_argument("--lazyslide", metavar="PYTHON", help="the Python of an environment that has LazySlide")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--radius", type=int, default=5000, help="of the tissue that is encoded, in pixels")
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    device, seed = choose_device(arguments.device), arguments.seed
    with tempfile.TemporaryDirectory() as folder:
        scratch = Path(folder)
        for part in arguments.parts:
            if part == "reading":
                for name, downsamples in PYRAMIDS.items():
                    print(
                        f"Reading, {name}:",
                        compare_reading(make_slide(scratch / "read.svs", 24_000, 9000, downsamples, seed)),
                    )
            elif part == "readers":
                slide = make_slide(scratch / "read.svs", 24_000, 9000, PYRAMIDS["without one"], seed)
                print("Readers:", compare_readers(slide))
            elif part == "memory":
                # The first run on a machine also exports the encoder, which takes more memory than any slide.
                peak_megabytes(make_slide(scratch / "small.svs", 2000, 900, (1,), seed), scratch / "first")
                for side in (20_000, 100_000):
                    slide = make_slide(scratch / f"{side}.svs", side, 0.3 * side, (1, 4, 16, 64), seed)
                    print(f"Peak memory, {side} px a side: {peak_megabytes(slide, scratch / str(side)):.0f} MB")
            else:
                slide = make_slide(scratch / "encode.svs", 20_000, arguments.radius, PYRAMIDS["without one"], seed)
                warm_up, recipe = make_slide(scratch / "small.svs", 2000, 900, (1,), seed), Recipe.choose(part)
                ours = our_rate([slide], warm_up, recipe, device, scratch)
                rates = dict(
                    zip(("baseline", "bare encoder"), baseline_and_bare_rates(slide, recipe, device), strict=True)
                )
                if arguments.lazyslide and part == "resnet50":
                    command = [
                        arguments.lazyslide,
                        "-I",
                        Path(__file__).with_name("lazyslide_peer.py"),
                        slide,
                        recipe.folder,
                        str(device),
                    ]
                    rates["LazySlide"] = json.loads(subprocess.check_output(command).splitlines()[-1])
                print(
                    f"{part}: {ours:.1f} images a second;",
                    "; ".join(f"{n} {r:.1f}, {ours / r:.2f}x" for n, r in rates.items()),
                )


if __name__ == "__main__":
    main()
