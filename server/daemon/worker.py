"""The process that runs the `ServerApp`, and keeps the SuperLink's list of keys in step with the admitted sites."""

import logging
import os
import sys
import time
from pathlib import Path

import httpx

from fedslide.common.daemon.state_folder import open_store
from fedslide.common.daemon.supervisor import start_logging
from fedslide.common.exchange.flower_private import Control, Runtime
from fedslide.common.methods.table import METHODS
from fedslide.common.storage.store import Store
from fedslide.server.daemon.folder import SIDE
from fedslide.server.daemon.gateway import DOORBELL
from fedslide.server.exchange.messenger import Connection
from fedslide.server.history.records import Member
from fedslide.server.scheduling.app import build_server_app

log = logging.getLogger("fedslide.server.daemon.worker")

BUNDLE = {"pyproject.toml": Path(__file__).with_name("flower_app.toml").read_bytes()}
REFRESH_SECONDS = 0.5


class Registry:
    """The `Roster` of a real federation. A revoked key stays registered, and the gateway turns it away."""

    def __init__(self, store: Store, control: Control) -> None:
        self._store, self._control = store, control
        self._connections: dict[str, Connection | None] = {}
        self._refreshed = -REFRESH_SECONDS

    def __call__(self) -> dict[str, Connection | None]:
        if time.monotonic() - self._refreshed >= REFRESH_SECONDS:
            nodes, self._connections = self._control.nodes(), {}
            for member in self._store.all(Member):
                node = nodes.get(member.public_key)
                if not member.revoked:
                    if node is None:
                        self._control.register(member.public_key)
                    self._connections[member.name] = (
                        Connection(node.id, node.online_since) if node and node.online_since else None
                    )
            self._refreshed = time.monotonic()
        return self._connections


def main(folder: Path, link_port: int, secret_file: Path) -> None:
    start_logging()
    store, control = open_store(folder, SIDE), Control(link_port, secret_file.read_bytes())
    while True:
        try:
            control.start_run(BUNDLE)
            break
        except httpx.TransportError:  # The SuperLink is still starting.
            time.sleep(0.2)
    (folder / DOORBELL).touch()
    app = build_server_app(
        store, METHODS, Registry(store, control), lambda number: log.info("Round %d is done.", number)
    )
    Runtime(link_port, secret_file.read_bytes()).serve_run(
        app, lambda: os.utime(folder / DOORBELL, ns=(time.time_ns(),) * 2)
    )


if __name__ == "__main__":
    main(Path(sys.argv[1]), int(sys.argv[2]), Path(sys.argv[3]))
