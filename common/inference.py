"""Running a model's heads over bags."""

from collections.abc import Iterable

import torch
from torch import Tensor

from fedslide.common.bags import Bag, Stack, in_groups
from fedslide.common.classifier import Classifier, Output
from fedslide.common.familiarity import distances
from fedslide.common.fusion import HeadScores
from fedslide.common.model import Model
from fedslide.common.networks import threads_for
from fedslide.common.statistics import sketch


@torch.no_grad()
def run_network(network: Classifier, bags: list[Bag]) -> Output:
    """HIT's output for whole bags, on the CPU. Bags of like length go together, so that little is padding."""
    order = torch.tensor([len(bag) for bag in bags]).argsort(stable=True)
    device = network.head_weight.device
    outputs = [network(Stack.of([bags[i] for i in part.tolist()], device)) for part in order.split(16)]
    return Output(*(torch.cat(field).cpu()[order.argsort()] for field in zip(*outputs, strict=True)))


def embed(network: Classifier, bags: Iterable[Bag]) -> Tensor:
    """`[B, width]` unit slide embeddings, which are also the slides' PPGD gradients."""
    with threads_for(network.architecture):
        return torch.nn.functional.normalize(
            torch.cat([run_network(network, group).slides for group in in_groups(bags)])
        )


class Scorer:
    """A model made ready on a device."""

    def __init__(self, model: Model, device: torch.device) -> None:
        self.model, self.device = model, device
        self.network = model.network.build().to(device).requires_grad_(False) if model.network else None
        self.matrix = model.closed_form.matrix.to(device) if model.closed_form else None

    def __call__(self, bags: Iterable[Bag]) -> HeadScores:
        head, shapes = self.model.closed_form, self.model.shapes
        logits, scores, far = [], [], []
        for group in in_groups(bags):
            if self.network is not None:
                logits.append(run_network(self.network, group).logits)
            if head and self.matrix is not None:
                sketches = [sketch(bag.regions.to(self.device), self.matrix) for bag in group]
                scores.append(head.scores(torch.stack(sketches).cpu()))
            if shapes:
                far.append(distances(shapes, group))
        return HeadScores(*(torch.cat(parts) if parts else None for parts in (logits, scores, far)))
