"""The one place where the coordinator asks for sums under noise, and adds them up."""

import hashlib
import logging
import math
from collections.abc import Mapping

import torch

from fedslide.common.exchange import messages
from fedslide.common.model import Model
from fedslide.common.privacy.masks import GRID, Peer
from fedslide.common.runtime import limits
from fedslide.common.storage.tensor_records import check_tensor
from fedslide.common.sums.protocol import Sum, Total
from fedslide.server.exchange.messenger import Cause, Loss, Messenger, SitesLostError
from fedslide.server.history.lineage import withdrawn
from fedslide.server.history.records import Member
from fedslide.server.history.tensors import Journalled, NoisedSums
from fedslide.server.stages.noised.shares import Shares
from fedslide.server.stages.plan import StagePlan

log = logging.getLogger(__name__)

# Each repeat is charged. These are for one sum, and for one stage.
MOST_NEW_KEYS, MOST_UNMASKED = 3, 2


class ImpossibleTotalsError(Exception):
    """Totals are impossible again and again, and no site's own part shows whose fault that is."""


def journal_key(plan: StagePlan, index: int) -> str:
    """The same for a stage that is planned again with the same batches, whichever sites are present."""
    stage = plan.stage
    names = [stage.number, stage.parent, plan.classes, [batch.name for batch in stage.batches]]
    return f"{hashlib.sha256(repr(names).encode()).hexdigest()[:32]} {index}"


class NoisedCollector:
    def __init__(self, plan: StagePlan, messenger: Messenger, declared: float) -> None:
        """`declared` is the sum of the shares that will be asked of the stage's own training patients."""
        self.plan, self._messenger = plan, messenger
        gone, store = withdrawn(plan.store), plan.store
        stages = [note.reached_by for note in plan.notes if store.has(NoisedSums, note.number)]
        ages = {b.name: sum(b.name in held for held in stages) for b in plan.batches if b.name not in gone}
        self.shares = Shares(plan.stage.epsilon, declared, ages, {batch.name for batch in plan.stage.batches})
        self.round = self._asked = self._unmasked = 0
        self.most_patients: float = limits.BATCH_PATIENTS * len(plan.batches)
        """No sum is over more."""
        self._peers: dict[str, Peer] = {}

    def total(
        self, wanted: Sum, share: float, rehearsed: float = 0, candidate: Model | None = None, against: int = 0
    ) -> Total:
        plan, key = self.plan, journal_key(self.plan, self._asked)
        deviation, fractions = self.shares.take(wanted, share, rehearsed)
        self._asked += 1
        if journalled := plan.store.get(Journalled, key):
            return journalled.total
        noise = messages.Noise(
            stage=plan.stage.number,
            round=self.round,
            deviation=deviation,
            fractions=tuple(fractions.values()),
            classes=plan.classes,
            peers=(),
        )
        light = candidate and candidate.replace(heads=tuple(head.to_score() for head in candidate.heads))
        request = messages.Collect(
            sums=(wanted,), batches=tuple(fractions), candidate=light, against=against, noise=noise
        )
        total = added_up(request, self._ask(request, masked=True))
        if not self._is_possible(total, wanted):
            total = self._screened(request, wanted)
        with plan.saving():
            plan.store.put(Journalled(total=total), key)
        return total

    def _screened(self, request: messages.Collect, wanted: Sum) -> Total:
        """Masks hide whose part is wrong. So each site answers again without them, and adds all of the noise."""
        self._unmasked += 1
        if self._unmasked > MOST_UNMASKED:
            raise ImpossibleTotalsError
        log.warning("A total of %s is impossible. Each site is asked for its own part, with full noise.", wanted.kind)
        replies = self._ask(request, masked=False)
        if bad := [s for s, reply in replies.items() if not self._is_possible(added_up(request, {s: reply}), wanted)]:
            raise SitesLostError(
                dict.fromkeys(bad, Loss(Cause.UNUSABLE, f"sent a sum of {wanted.kind} that is impossible"))
            )
        return added_up(request, replies)

    def _is_possible(self, total: Total, wanted: Sum) -> bool:
        of_noise = total.noise * (math.sqrt(total.values.numel()) + 8)
        return float(total.values.double().norm()) <= self.most_patients * wanted.bound + of_noise

    def _ask(self, request: messages.Collect, masked: bool) -> dict[str, messages.Masked]:
        def screen(_: str, reply: messages.Masked) -> None:
            check_tensor("its sum", reply.words, math.prod(request.shape), dtype=torch.int64)

        def among(*peers: Peer) -> messages.Collect:
            return request.replace(noise=request.noise and request.noise.replace(peers=peers))

        new_keys = 0
        while True:
            peers = self._peers = self._peers or self._fetch_keys()
            requests = dict.fromkeys(peers, among(*peers.values())) if masked else {s: among(peers[s]) for s in peers}
            try:
                return self._messenger.ask(requests, messages.Masked, screen)
            except SitesLostError as error:
                if any(loss.cause != Cause.STALE_KEY for loss in error.losses.values()):
                    raise SitesLostError(
                        {s: e for s, e in error.losses.items() if e.cause != Cause.STALE_KEY}
                    ) from None
                self._peers, new_keys = {}, new_keys + 1
                if new_keys > MOST_NEW_KEYS:
                    loss = Loss(Cause.FAILED, "changed its key again and again on one request")
                    raise SitesLostError(dict.fromkeys(error.losses, loss)) from None

    def _fetch_keys(self) -> dict[str, Peer]:
        def peer(site: str, reply: messages.Key) -> Peer:
            return Peer(name=site, identity=self.plan.store.require(Member, site).public_key, **dict(reply.signed))

        requests = dict.fromkeys(self.plan.stage.sites, messages.KeyQuery())
        replies = self._messenger.ask(requests, messages.Key, lambda site, reply: peer(site, reply).check())
        return {site: peer(site, reply) for site, reply in replies.items()}


def added_up(request: messages.Collect, replies: Mapping[str, messages.Masked]) -> Total:
    """The words wrap, and so the masks cancel exactly."""
    assert request.noise
    words = sum((reply.words.numpy() for reply in replies.values()), start=0)
    deviation = request.noise.deviation
    return Total(
        values=torch.as_tensor(words * (GRID * deviation), dtype=torch.float32).view(request.shape),
        noise=deviation * math.sqrt(sum(reply.noise_share for reply in replies.values())),
    )
