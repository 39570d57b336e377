"""Running a model's heads over bags."""

from collections.abc import Iterable

import torch
from torch import Tensor

from fedslide.common.bags import Bag, Stack, in_groups
from fedslide.common.classifier import Classifier, Output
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
        self.network = model.network.build().to(device) if model.network else None
        self._head = model.closed_form
        self._matrix = self._head.matrix.to(device) if self._head else None

    def __call__(self, bags: Iterable[Bag]) -> HeadScores:
        logits: list[Tensor] = []
        sketches: list[Tensor] = []
        for group in in_groups(bags):
            if self.network is not None:
                logits.append(run_network(self.network, group).logits)
            if self._matrix is not None:
                sketches.extend(sketch(bag.regions.to(self._matrix.device), self._matrix).cpu() for bag in group)
        return HeadScores(
            hit=torch.cat(logits) if logits else None,
            closed_form=self._head.scores(torch.stack(sketches)) if self._head and sketches else None,
        )
