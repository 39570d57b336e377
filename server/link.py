"""Asking sites for things over a Flower `Grid`."""

import time
from collections.abc import Iterable, Mapping
from typing import TypeVar

from flwr.app import Message
from flwr.serverapp import Grid

from fedslide.common.messages import Reply, Request, pack, unpack
from fedslide.common.store import Store
from fedslide.server.state import Member

R = TypeVar("R", bound=Reply)


class SiteError(Exception):
    """A site gave no usable answer."""


class Link:
    def __init__(self, grid: Grid, store: Store) -> None:
        self._grid, self._store = grid, store

    def connected(self) -> list[str]:
        online = set(self._grid.get_node_ids())
        return [member.name for member in self._store.all(Member) if member.node_id in online]

    def ask(self, requests: Mapping[str, Request], kind: type[R]) -> dict[str, R]:
        """Each site's reply, in order of site name, so that sums do not depend on who answered first."""
        nodes = {member.name: member.node_id for member in self._store.all(Member)}
        sites = sorted(requests)
        contents = {id(request): pack(request) for request in {id(r): r for r in requests.values()}.values()}
        outgoing = (Message(contents[id(requests[site])], nodes[site], requests[site].message_type) for site in sites)
        pending = dict(zip(self._grid.push_messages(outgoing), sites, strict=True))
        replies = {}
        while pending:
            for message in self._grid.pull_messages(list(pending)):
                site = pending.pop(message.metadata.reply_to_message_id)
                if message.has_error():
                    raise SiteError(f"{site} failed with code {message.error.code}. Its own log says why.")
                replies[site] = unpack(message, kind)
            if pending:
                time.sleep(0.05)
        return dict(sorted(replies.items()))

    def ask_all(self, sites: Iterable[str], request: Request, kind: type[R]) -> dict[str, R]:
        return self.ask(dict.fromkeys(sites, request), kind)
