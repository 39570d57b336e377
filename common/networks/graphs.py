"""A small network's forward and backward passes as CUDA graphs: two launches in place of two hundred."""

from collections.abc import Callable
from functools import lru_cache
from typing import cast

import torch
from torch import Tensor
from torch.func import functional_call
from torch.nn.functional import pad

from fedslide.common.bags import Stack
from fedslide.common.networks.classifier import LAST_LAYER, Architecture, Classifier, Output, Pass
from fedslide.common.networks.pace import is_small
from fedslide.common.networks.table import build_network

# A graph is for one shape. Steps are filled up with blank bags to a multiple of this, so that a few graphs serve all.
BAGS_APART = 16


def can_replay(network: Classifier, stack: Stack) -> bool:
    is_plain = stack.patches is None and stack.present is None
    # PyTorch records on one stream for a process's life, which belongs to the first GPU that it was asked about.
    stream = torch.cuda.graph.default_capture_stream
    is_there = stack.regions.is_cuda and (stream is None or stream.device == stack.regions.device)
    return is_there and is_plain and network.never_waits and is_small(network.architecture)


def replayed(network: Classifier, stack: Stack, described: int) -> Output:
    """As the network's own pass. The next replay writes over it, and it can be differentiated only once."""
    bags, regions, _ = stack.regions.shape
    filled = pad(stack.regions, (0, 0, 0, 0, 0, -bags % BAGS_APART))
    weights = torch.cat([weight.flatten() for weight in _body(network).values()])
    with torch.cuda.device(weights.device):
        graph = _recorded(network.architecture, len(filled), regions, min(described, regions), weights.device)
        slides, features = graph(weights, filled)
    return network.output(slides[:bags], features[:bags])


def _body(network: Classifier) -> dict[str, Tensor]:
    """Without the last layer, which grows, a graph serves every stage and every site of a process."""
    return {name: weight for name, weight in network.named_parameters() if name not in LAST_LAYER}


@lru_cache(maxsize=64)
def _recorded(
    architecture: Architecture, bags: int, regions: int, described: int, device: torch.device
) -> Callable[[Tensor, Tensor], tuple[Tensor, Tensor]]:
    network = build_network(architecture, 1).to(device).requires_grad_(False)
    body = _body(network)
    sizes = [weight.numel() for weight in body.values()]

    def run(weights: Tensor, rows: Tensor) -> tuple[Tensor, Tensor]:
        given = {name: part.view_as(body[name]) for name, part in zip(body, weights.split(sizes), strict=True)}
        output = functional_call(network, given, (Stack(rows), Pass(described)))
        return output.slides, output.regions

    rows = torch.zeros(bags, regions, architecture.features, device=device)
    graph = torch.cuda.make_graphed_callables(run, (torch.zeros(sum(sizes), device=device, requires_grad=True), rows))
    # The graph reads the network's buffers, so the network must live as long.
    vars(graph)["network"] = network
    return cast(Callable[[Tensor, Tensor], tuple[Tensor, Tensor]], graph)
