"""Running a network over whole bags."""

from collections.abc import Iterable, Sequence

import torch
from torch import Tensor

from fedslide.common.bags import Bag, Stack, in_groups
from fedslide.common.networks.classifier import Classifier, Output
from fedslide.common.networks.pace import threads_for
from fedslide.common.runtime.devices import sent


@torch.no_grad()
def run_network(network: Classifier, bags: Iterable[Bag]) -> Output:
    """The output for whole bags, on the CPU."""
    with threads_for(network.architecture):
        output = _joined([_run_group(network, group) for group in in_groups(bags)])
    return Output(*(field.cpu() for field in output))


def _run_group(network: Classifier, bags: Sequence[Bag]) -> Output:
    """Bags of like length go together, so that little is padding."""
    order = torch.tensor([len(bag) for bag in bags]).argsort(stable=True)
    device = network.head_weight.device
    output = _joined([network(Stack.of([bags[i] for i in part.tolist()], device)) for part in order.split(16)])
    places = sent(order.argsort(), device)
    return Output(*(field[places] for field in output))


def _joined(outputs: Sequence[Output]) -> Output:
    return Output(*(torch.cat(field) for field in zip(*outputs, strict=True)))


def embed(network: Classifier, bags: Iterable[Bag]) -> Tensor:
    """`[B, width]` unit slide embeddings, which are also the slides' PPGD gradients."""
    return torch.nn.functional.normalize(run_network(network, bags).slides)
