"""The part of the gate that a sum under noise passes: it is bounded, charged, noised, masked and kept."""

import hashlib
import os
from collections.abc import Callable, Sequence
from itertools import count
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from fedslide.client.batches.records import Peers, Profile
from fedslide.client.cohorts.slide import Slide
from fedslide.client.privacy.budget import Accounts, Budgets
from fedslide.common.daemon.identity import fingerprint, public_key_of
from fedslide.common.exchange.messages import Collect, Masked, Noise, UnusableError
from fedslide.common.privacy.accountant import budget_of
from fedslide.common.privacy.clipping import Factors, clipped_total
from fedslide.common.privacy.masks import GRID, MaskKey, noise_share, standard_normal
from fedslide.common.storage.records import Record
from fedslide.common.storage.store import Store
from fedslide.common.storage.tensor_records import TensorRecord
from fedslide.common.sums.protocol import Sum

REPLIES_KEPT = 64
# Far more than all the rounding in a lifetime of sums.
MARGIN = 1 - 1e-6


class Parts(NamedTuple):
    """The slides' terms, before anything protects them."""

    slides: Sequence[Slide]
    fractions: Sequence[float]
    factors: Factors


class KeptReply(TensorRecord):
    reply: Masked


class KeptReplies(Record):
    digests: tuple[str, ...] = ()


class StaleKeyError(Exception):
    """The request names a mask key that this site no longer has."""


def forget_replies(store: Store, keep: int = 0) -> None:
    digests = (store.get(KeptReplies) or KeptReplies()).digests
    gone = max(len(digests) - keep, 0)
    for digest in digests[:gone]:
        store.delete(KeptReply, digest)
    if gone:
        store.put(KeptReplies(digests=digests[gone:]))


class Noiser:
    def __init__(self, store: Store, identity: bytes, seed: int | None) -> None:
        """Only a simulation gives a seed. Its sites have no counter outside their stores."""
        self._store, self._identity, self._public_key = store, identity, public_key_of(identity)
        self.budgets, self._seed, self._draws = Budgets(store, identity, seed is None), seed, count()
        self.key, self._answered = MaskKey(identity), set[str]()

    def reply(
        self, request: Collect, parts: Callable[[], Parts], record: Callable[[Masked, int, float], None]
    ) -> Masked:
        """`record` is told the reply, its patients and the most that any has spent, in the charge's transaction."""
        noise, wanted, digest = request.noise, request.sums[0], hashlib.sha256(request.to_bytes()).hexdigest()
        assert noise and isinstance(wanted, Sum)
        if kept := self._store.get(KeptReply, digest):
            return kept.reply
        # A second reply under the same masks would let this site's noise, which its peers count on, be averaged away.
        if digest in self._answered:
            self.key, self._answered = MaskKey(self._identity), set()
        if (self._public_key, self.key.signed.key) not in ((peer.identity, peer.key) for peer in noise.peers):
            raise StaleKeyError
        slides, fractions, factors = parts()
        peers = {fingerprint(peer.identity): peer.name for peer in noise.peers if peer.identity != self._public_key}
        with self.budgets.accounts(slides) as accounts:
            profile = self._store.require(Profile)
            trusted = len(peers.keys() & profile.pinned) if profile.pinned else None
            share = noise_share(len(noise.peers), trusted)
            total, spent = _charged(accounts, fractions, factors, wanted.bound, noise.deviation, profile.epsilon)
            reply = Masked(words=self._hidden(total, noise, share, digest), noise_share=share)
            self._store.put(KeptReply(reply=reply), digest)
            earlier = (self._store.get(KeptReplies) or KeptReplies()).digests
            self._store.put(KeptReplies(digests=(*earlier, digest)))
            forget_replies(self._store, REPLIES_KEPT)
            if peers:
                self._store.put(Peers(names=peers))
            record(reply, len(accounts.spent), spent)
        self._answered.add(digest)
        return reply

    def _hidden(self, total: Tensor, noise: Noise, share: float, digest: str) -> Tensor:
        key = os.urandom(32)
        if self._seed is not None:
            key = hashlib.sha256(f"{self._seed} {next(self._draws)}".encode()).digest()
        noised = total.numpy() / noise.deviation + share**0.5 * standard_normal(key, len(total))
        try:
            mask = self.key.mask(noise.peers, bytes.fromhex(digest), len(total))
        except ValueError:
            raise UnusableError("The coordinator's request is unusable: a peer's key is not a real one.") from None
        return torch.from_numpy(np.rint(noised / GRID).astype(np.int64) + mask)


def _charged(
    accounts: Accounts, fractions: Sequence[float], factors: Factors, bound: float, noise: float, epsilon: float | None
) -> tuple[Tensor, float]:
    """The total, with each patient cut to what they can afford, and the most that any has spent after it."""
    owners, spent = torch.tensor(accounts.owners, dtype=torch.long), torch.tensor(accounts.spent, dtype=torch.float64)
    limits = torch.full_like(spent, bound)
    if epsilon is not None:
        asked = torch.zeros_like(spent).scatter_reduce_(0, owners, torch.tensor(fractions, dtype=spent.dtype), "amax")
        limits = limits.minimum(noise * (asked * (MARGIN * budget_of(epsilon) - spent).clamp_min(0)).sqrt())
    total, lengths = clipped_total(factors, owners, 1 / owners.bincount()[owners].double(), limits)
    charges = (lengths / noise).square()
    accounts.charge(charges.tolist())
    return total, max((spent + charges).tolist(), default=0)
