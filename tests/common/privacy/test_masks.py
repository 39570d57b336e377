import os

import numpy as np
import pytest
from scipy.stats import kstest

from fedslide.common.daemon.identity import new_key, public_key_of
from fedslide.common.privacy.masks import MaskKey, Peer, noise_share, standard_normal


def sites(count):
    identities = [new_key() for _ in range(count)]
    keys = [MaskKey(identity) for identity in identities]
    pairs = zip(identities, keys, strict=True)
    return keys, [Peer(name="", identity=public_key_of(identity), **dict(key.signed)) for identity, key in pairs]


@pytest.mark.parametrize("count", [2, 3, 9])
def test_masks_cancel_exactly_and_only_all_together_for_one_request(count):
    keys, peers = sites(count)
    masks = [key.mask(peers, b"request", 4000) for key in keys]
    assert not sum(masks).any()
    for left_over in (sum(masks[1:]), sum(masks[1:]) + keys[0].mask(peers, b"another", 4000)):
        assert kstest(left_over / 2**64 + 0.5, "uniform").pvalue > 1e-6


def test_a_key_must_be_signed_by_its_site():
    _, (one, other) = sites(2)
    one.check()
    for forged in (one.replace(key=other.key), one.replace(identity=other.identity)):
        with pytest.raises(ValueError, match="not signed"):
            forged.check()
    with pytest.raises(ValueError, match="misspelled"):
        one.replace(identity=one.identity + "\n").check()


def test_the_noise_is_gaussian():
    drawn = standard_normal(os.urandom(32), 200_000)
    assert kstest(drawn, "norm").pvalue > 1e-6 and 3.5 < np.abs(drawn).max() < 7


@pytest.mark.parametrize("count", range(1, 20))
def test_the_noise_is_whole_without_any_one_other_sites(count):
    assert noise_share(count) * max(count - 1, 1) >= 1 - 1e-12 and noise_share(count) >= 1 / 8
    for trusted in range(count):
        assert noise_share(count, trusted) + max(trusted - 1, 0) * noise_share(count) >= 1 - 1e-12
