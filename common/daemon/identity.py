"""A site's key, and the signed headers that prove it. They have the form that Flower's own nodes send."""

import hashlib
import re
from base64 import b64decode, b64encode
from collections.abc import Mapping
from datetime import UTC, datetime
from typing import Annotated

from cryptography.exceptions import InvalidSignature, UnsupportedAlgorithm
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from pydantic import AfterValidator

KEY_HEADER, SIGNATURE_HEADER, TIME_HEADER = "flwr-public-key", "flwr-signature", "flwr-timestamp"
# Flower's limits on a signature's time: the signer's clock may be this far ahead, or this far behind.
MOST_AHEAD, MOST_BEHIND = 5, 305
SIGNING = ec.ECDSA(hashes.SHA256())


def new_key() -> bytes:
    key = ec.generate_private_key(ec.SECP384R1())
    return key.private_bytes(
        serialization.Encoding.PEM, serialization.PrivateFormat.OpenSSH, serialization.NoEncryption()
    )


def _private(key: bytes) -> ec.EllipticCurvePrivateKey:
    loaded = serialization.load_ssh_private_key(key, None)
    assert isinstance(loaded, ec.EllipticCurvePrivateKey)
    return loaded


def _pem(key: ec.EllipticCurvePublicKey) -> str:
    return key.public_bytes(serialization.Encoding.PEM, serialization.PublicFormat.SubjectPublicKeyInfo).decode()


def _public(pem: str) -> ec.EllipticCurvePublicKey:
    try:
        key = serialization.load_pem_public_key(pem.encode())
    except (ValueError, UnsupportedAlgorithm):
        key = None
    if not (isinstance(key, ec.EllipticCurvePublicKey) and isinstance(key.curve, ec.SECP384R1)):
        raise ValueError("this is not a whole ECDSA P-384 public key")
    return key


def public_key_of(key: bytes) -> str:
    return _pem(_private(key).public_key())


def canonical(pem: str) -> str:
    """One spelling for a public key, whatever an e-mail did to its line ends."""
    return _pem(_public(pem))


def sign(key: bytes, data: bytes) -> bytes:
    return _private(key).sign(data, SIGNING)


def check_signature(pem: str, data: bytes, signature: bytes) -> None:
    """Raises ValueError. A key has one spelling, so that one site cannot pass for two."""
    try:
        _public(pem).verify(signature, data, SIGNING)
    except InvalidSignature:
        raise ValueError("a key is not signed by its site") from None
    if pem != canonical(pem):
        raise ValueError("a site's identity is misspelled")


def signed_headers(key: bytes) -> dict[str, str]:
    now = datetime.now(UTC).isoformat()
    signature = sign(key, now.encode())
    return {
        KEY_HEADER: b64encode(public_key_of(key).encode()).decode(),
        SIGNATURE_HEADER: b64encode(signature).decode(),
        TIME_HEADER: now,
    }


def signer(headers: Mapping[str, str]) -> str | None:
    """The public key that signed these headers just now, or None."""
    try:
        key, signed = _public(b64decode(headers[KEY_HEADER]).decode()), headers[TIME_HEADER]
        key.verify(b64decode(headers[SIGNATURE_HEADER]), signed.encode(), SIGNING)
        age = (datetime.now(UTC) - datetime.fromisoformat(signed)).total_seconds()
    except (KeyError, ValueError, TypeError, InvalidSignature):
        return None
    return _pem(key) if -MOST_AHEAD < age < MOST_BEHIND else None


def _checked_fingerprint(written: str) -> str:
    if not re.fullmatch("[0-9a-f]{24}", digits := re.sub(r"[-\s]", "", written.lower())):
        raise ValueError(f"{written!r} is not a fingerprint, which has six groups of four letters and digits")
    return _in_groups(digits)


def _in_groups(digest: str) -> str:
    return "-".join(digest[start : start + 4] for start in range(0, 24, 4))


Fingerprint = Annotated[str, AfterValidator(_checked_fingerprint)]


def fingerprint(pem: str) -> str:
    """A short form of a key or a certificate, for two people to compare by telephone."""
    return _in_groups(hashlib.sha256("".join(pem.split()).encode()).hexdigest())
