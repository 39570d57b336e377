"""ADaFGrad's training at the paper's size, against a plain version of it, on synthetic bags.

    python -m fedslide.simulations.benchmarks.training [--device cuda]

The plain version is eager and in fp32. It takes one slide and one replay a step, and PPGD's gradient from autograd.
Both versions have the same HIT and losses, and see all 200 regions of every slide and of every replay.
"""

import time
from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy, normalize

from fedslide.client.batches.records import Profile
from fedslide.client.cohorts.cache import Cache
from fedslide.client.cohorts.loader import BagLoader
from fedslide.client.cohorts.slide import Slide
from fedslide.client.training.local import train_round
from fedslide.client.training.training_set import TrainingSet
from fedslide.common.bags import Bag, Stack, scale_rows
from fedslide.common.exchange.messages import TrainingPlan
from fedslide.common.methods.adafgrad import ADaFGrad
from fedslide.common.methods.class_buffer import ClassBuffer
from fedslide.common.networks.classifier import Architecture, Pass
from fedslide.common.networks.learner import Learner
from fedslide.common.networks.losses import gradient_distillation_loss, prototype_loss, self_similarity_loss
from fedslide.common.runtime.devices import choose_device
from fedslide.common.tasks.task import ClassName
from fedslide.simulations.benchmarks.harness import parser_for

REGIONS, PATCHES, FEATURES, WIDTH, SLIDES = 200, 16, 768, 384, 16
CLASSES = (ClassName("old", "a"), ClassName("new", "b"))
SETTINGS = ADaFGrad.defaults.replace(region_share=1, bags_per_step=SLIDES, replays_per_step=SLIDES, min_steps=1)
ARCHITECTURE = Architecture(features=FEATURES, patches=PATCHES, width=WIDTH)


def plain(bags: Sequence[Bag], prototypes: Tensor, device: torch.device, steps: int) -> Callable[[], int]:
    learner = Learner(ARCHITECTURE, len(CLASSES), FEATURES).to(device)
    torch.nn.init.normal_(learner.network.head_weight, std=0.02)
    optimiser = torch.optim.Adam(learner.parameters(), 1e-5)
    old, new = torch.arange(2, device=device).split(1)
    past, prototypes = torch.randn(1, WIDTH, device=device), prototypes.to(device)

    def run() -> int:
        for step in range(steps):
            real, replayed = (
                learner.network(Stack.of([bags[(step + n) % SLIDES]], device), Pass(REGIONS)) for n in (0, 1)
            )
            head, aligned = learner.network.head_weight, learner.aligner(real.regions)
            torch.autograd.grad(real.logits[0, 1], head, retain_graph=True)  # For the buffer.
            (present,) = torch.autograd.grad(replayed.logits[0, 0], head, create_graph=True)
            loss = (
                cross_entropy(real.logits, new)
                + SETTINGS.prototype_weight * prototype_loss(aligned, new, prototypes)
                + SETTINGS.self_similarity_weight * self_similarity_loss(aligned, real.regions)
                + SETTINGS.replay_weight * cross_entropy(replayed.logits, old)
                + SETTINGS.ppgd_weight * gradient_distillation_loss(present[:1], past)
            )
            optimiser.zero_grad()
            loss.backward()
            optimiser.step()
        loss.item()  # Wait for a GPU to finish.
        return steps

    return run


def ours(
    bags: Sequence[Bag], prototypes: Tensor, device: torch.device, epochs: int, traced: float
) -> Callable[[], int]:
    """A whole round at a site, sampling and noise included."""
    slides = [Slide(slide_id=str(n), patient=str(n), task="new", label="b", path=str(n)) for n in range(SLIDES)]
    generator = torch.Generator().manual_seed(0)
    offered = (
        ClassBuffer.of_slide(CLASSES[0], slide.patient, bag, torch.randn(WIDTH), PATCHES, generator)
        for slide, bag in zip(slides, bags, strict=True)
    )
    plan = TrainingPlan(
        stage=2,
        method="adafgrad",
        settings=SETTINGS.replace(local_epochs=epochs, patch_gradient_share=traced),
        seed=0,
        architecture=ARCHITECTURE,
        classes=CLASSES,
        patients=(SLIDES, SLIDES),
        sites=1,
        prototypes=prototypes,
    )
    cache, buffers = Cache(), ADaFGrad.buffer.restock([], offered, SETTINGS.buffer_regions)
    for slide, bag in zip(slides, bags, strict=True):
        cache.fetch(f"./{slide.path}", partial(bag.to, bag.regions.device))
    site = Profile(name="site", min_patients=1)  # So that there is exactly one replay for each slide.
    data = TrainingSet(site, plan, slides, buffers, BagLoader(cache), lambda _: None, device)
    weights = data.learner.to_vector().cpu().normal_(std=0.02)

    def run() -> int:
        train_round(data, ADaFGrad(), weights, 1, 0)
        return epochs * SLIDES

    return run


def compare(device: torch.device) -> None:
    shapes = (REGIONS, FEATURES), (REGIONS, PATCHES, FEATURES)
    bags = [Bag(*(scale_rows(torch.randn(shape)) for shape in shapes)) for _ in range(SLIDES)]
    prototypes, scale = normalize(torch.randn(20, FEATURES)), 1 if device.type == "cpu" else 20
    versions = {
        "plain": plain([bag.to(device) for bag in bags], prototypes, device, 4 * scale),
        "fedslide": ours(bags, prototypes, device, scale, SETTINGS.patch_gradient_share),
        "fedslide, with every region's gradient": ours(bags, prototypes, device, scale, 1),
    }
    best = dict.fromkeys(versions, 0.0)
    for _ in range(2):  # The first turn warms up.
        for name, run in versions.items():
            started = time.perf_counter()
            best[name] = max(best[name], run() / (time.perf_counter() - started))
    print(f"{device}, {torch.get_num_threads()} threads")
    for name, rate in best.items():
        print(f"{name}: {rate:.2f} slides a second, {rate / best['plain']:.2f}x")


def main() -> None:
    parser = parser_for(__doc__)
    parser.add_argument("--device", default="auto")
    compare(choose_device(parser.parse_args().device))


if __name__ == "__main__":
    main()
