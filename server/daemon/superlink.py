"""Flower's SuperLink, on loopback. It has no database, so messages in flight never reach the disk.

The gateway ends TLS. The SuperLink still checks every signature, and the gateway keeps nodes from registering keys.
"""

import sys
from pathlib import Path

from fedslide.common.daemon.supervisor import become
from fedslide.common.exchange.flower_private import guard_superlink

if __name__ == "__main__":
    port, secret_file = sys.argv[1:]
    guard_superlink(Path(secret_file).read_bytes())
    become(
        "flower-superlink",
        *("--host", "127.0.0.1", "--port", port, "--insecure"),
        *("--isolation", "process", "--superexec-auth-secret-file", secret_file),
        "--disable-runtime-dependency-installation",
    )
