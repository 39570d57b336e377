"""Seeds that depend on what is being drawn, never on what was drawn before."""

import hashlib
import json


def derive_seed(*parts: str | int) -> int:
    """A 63-bit number that is the same for the same parts, in every process and on every machine."""
    return int.from_bytes(hashlib.sha256(json.dumps(parts).encode()).digest()[:8], "big") >> 1
