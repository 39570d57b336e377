"""`coordinator run`: the SuperLink, the gateway and the ServerApp's worker, under one supervisor."""

import logging
import socket
from pathlib import Path

from fedslide.common.daemon.state_folder import new_secret
from fedslide.common.daemon.supervisor import Child, free_port, only_daemon, supervise
from fedslide.common.exchange.joining import Invitation, split_address
from fedslide.common.runtime.errors import InputError
from fedslide.server.history.decisions import doubts, open_coordinator
from fedslide.server.history.records import Timing, report

log = logging.getLogger(__name__)
LOOPBACK = {"localhost": "127.0.0.1", "127.0.0.1": "127.0.0.1", "::1": "[::1]"}


def run(folder: Path, listen: str | None, timing: dict[str, object]) -> None:
    """`timing` changes the stored waiting times."""
    folder, store = folder.absolute(), open_coordinator(folder)
    address = store.require(Invitation).address
    host, port = split_address(address)
    listen = listen or f"{LOOPBACK.get(host, '[::]' if ':' in host else '0.0.0.0')}:{port}"
    with only_daemon(folder):
        try:
            socket.create_server(
                split_address(listen), family=socket.AF_INET6 if "[" in listen else socket.AF_INET
            ).close()
        except (OSError, ValueError) as error:
            raise InputError(
                f"Cannot listen on {listen}: {error}. Free that port, or choose another with --listen."
            ) from None
        store.put(Timing.from_user({**dict(store.require(Timing)), **timing}, "The waiting times"))
        report(store, connected=(), awaited=())
        link_port, secret = free_port(), new_secret(folder)
        log.info("The coordinator at %s is listening on %s.", address, listen)
        for doubt in doubts(store):
            log.warning("%s", doubt)
        children = [
            Child("SuperLink", "fedslide.server.daemon.superlink", [link_port, secret], takes_down=["worker"]),
            Child("worker", "fedslide.server.daemon.worker", [folder, link_port, secret], takes_down=["SuperLink"]),
            Child("gateway", "fedslide.server.daemon.gateway", [folder, listen, link_port, secret]),
        ]
        supervise(folder, children)
