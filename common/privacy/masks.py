"""Noise, and the pairwise masks under which only the sites' total shows (Bonawitz et al., without recovery)."""

from collections.abc import Sequence
from functools import lru_cache
from typing import Annotated

import numpy as np
from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey, X25519PublicKey
from cryptography.hazmat.primitives.ciphers import Cipher, algorithms
from cryptography.hazmat.primitives.kdf.hkdf import HKDF
from numpy.typing import NDArray
from pydantic import Field
from scipy.special import ndtri

from fedslide.common.daemon.identity import check_signature, sign
from fedslide.common.storage.records import Record

# Sums are whole numbers of this share of the noise's deviation. It is far coarser than a double's rounding, whose
# pattern would otherwise show through the noise.
GRID = 2.0**-16
LEAST_NOISE_SHARE = 1 / 8
_PURPOSE = b"fedslide mask key "


class SignedKey(Record):
    """An X25519 public key and its site's signature, both in hexadecimal."""

    key: Annotated[str, Field(pattern="^[0-9a-f]{64}$")]
    signature: Annotated[str, Field(pattern="^([0-9a-f]{2}){1,128}$")]


class Peer(SignedKey):
    name: Annotated[str, Field(max_length=300)]
    identity: Annotated[str, Field(max_length=1000)]
    """The PEM public key that the site was admitted with."""

    def check(self) -> None:
        """Raises ValueError."""
        _check(self.identity, self.key, self.signature)


@lru_cache(maxsize=1024)
def _check(identity: str, key: str, signature: str) -> None:
    check_signature(identity, _PURPOSE + bytes.fromhex(key), bytes.fromhex(signature))


def noise_share(sites: int, trusted_peers: int | None = None) -> float:
    """The share of a sum's variance that one site adds. The noise is whole even if one other site gives its own away.

    A site that trusts only some of its peers makes up for the rest.
    """
    usual = max(1 / max(sites - 1, 1), LEAST_NOISE_SHARE)
    return usual if trusted_peers is None else max(usual, 1 - max(trusted_peers - 1, 0) * usual)


def keystream(key: bytes, count: int) -> NDArray[np.int64]:
    """Each key is used for one stream only."""
    cipher = Cipher(algorithms.ChaCha20(key, bytes(16)), None).encryptor()
    return np.frombuffer(cipher.update(bytes(8 * count)), "<i8")


def standard_normal(key: bytes, count: int) -> NDArray[np.float64]:
    """Each word gives a sign and a point of the lower half, where doubles are finest."""
    words = keystream(key, count)
    return np.asarray(np.copysign(ndtri(((words & (2**63 - 1)) + 0.5) / 2**64), words))


class MaskKey:
    """It lives in memory alone, so that no copy of a site's folder can repeat its masks."""

    def __init__(self, identity: bytes) -> None:
        self._private, self._shared = X25519PrivateKey.generate(), dict[str, bytes]()
        public = self._private.public_key().public_bytes_raw()
        self.signed = SignedKey(key=public.hex(), signature=sign(identity, _PURPOSE + public).hex())

    def mask(self, peers: Sequence[Peer], request: bytes, count: int) -> NDArray[np.int64]:
        """Over all the peers these add up to zero, but only if each was given the request with this digest."""
        total = np.zeros(count, np.int64)
        for key in (peer.key for peer in peers if peer.key != self.signed.key):
            if key not in self._shared:
                self._shared[key] = self._private.exchange(X25519PublicKey.from_public_bytes(bytes.fromhex(key)))
            stream = keystream(HKDF(hashes.SHA256(), 32, None, request).derive(self._shared[key]), count)
            (np.add if key < self.signed.key else np.subtract)(total, stream, out=total)
        return total
