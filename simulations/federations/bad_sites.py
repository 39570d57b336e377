"""Sites that send what they should not, to test the coordinator's screening with."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch

from fedslide.client.exchange.site import Site
from fedslide.client.privacy.gate import Outgoing, ToNoise
from fedslide.common.exchange import messages
from fedslide.common.sums.batches import Offer
from fedslide.common.sums.statistics import BatchStatistics

EXAGGERATION = 100


def spoiling(offer: Callable[[Offer], Offer] = lambda offer: offer, **spoilers: Callable[[Any], Any]) -> type[Site]:
    """A site that changes its offers, and each subtotal of the named sums."""

    class BadSite(Site):
        def announce(self, poll: messages.Poll) -> Outgoing:
            honest: Any = super().announce(poll)
            reply = honest.reply.replace(offers=tuple(map(offer, honest.reply.offers)))
            return Outgoing(reply, honest.cells)

        def collect(self, request: messages.Collect) -> Outgoing | ToNoise:
            honest = super().collect(request)
            if isinstance(honest, ToNoise):
                return honest
            assert isinstance(honest.reply, messages.Subtotals)
            pairs = zip(request.sums, honest.reply.of_sums, strict=True)
            spoiled = (tuple(map(spoilers[each.kind], own)) if each.kind in spoilers else own for each, own in pairs)
            return replace(honest, reply=honest.reply.replace(of_sums=tuple(spoiled)))

    return BadSite


def _exaggerated(batch: BatchStatistics) -> BatchStatistics:
    scatters = {name: getattr(batch, name) for name in ("sketch_scatter", "slide_scatter", "region_scatter")}
    counted = {name: scatter.replace(count=EXAGGERATION * scatter.count) for name, scatter in scatters.items()}
    return batch.replace(patients=tuple(EXAGGERATION * count for count in batch.patients), **counted)


BAD_SITES = {
    "NaN": spoiling(change=lambda change: change.replace(total=change.total * torch.nan)),
    "wrong shapes": spoiling(change=lambda change: change.replace(total=change.total[:-1])),
    "hundredfold updates": spoiling(change=lambda change: change.replace(total=EXAGGERATION * change.total)),
    "false counts": spoiling(
        lambda offer: offer.replace(patients={label: EXAGGERATION * n for label, n in offer.patients.items()}),
        statistics=_exaggerated,
    ),
}
