"""A coordinator and its sites in one process, running the real apps."""

from collections.abc import Callable, Collection, Sequence
from pathlib import Path

import torch
from flwr.clientapp import ClientApp

from fedslide.client.batches.records import Profile
from fedslide.client.batches.registry import BatchRegistry
from fedslide.client.cohorts.cache import Cache
from fedslide.client.cohorts.slide import Slide, grouped
from fedslide.client.exchange.app import build_client_app
from fedslide.client.exchange.site import Site
from fedslide.client.privacy.audit import AuditEntry
from fedslide.common.daemon.identity import new_key, public_key_of
from fedslide.common.encoders.feature_spec import FeatureSpec
from fedslide.common.exchange.flower_private import from_wire
from fedslide.common.methods.protocol import Method
from fedslide.common.model import Model, Network
from fedslide.common.runtime.seeds import derive_seed
from fedslide.common.storage.store import Store
from fedslide.common.sums.batches import Policy
from fedslide.common.tasks.task import Task
from fedslide.server.exchange.messenger import Connection
from fedslide.server.history.records import Federation, Member, Timing
from fedslide.server.scheduling.app import UNTIL_IDLE, build_server_app
from fedslide.simulations.federations.grid import COORDINATOR_NODE, LocalGrid, context_of

AT_ONCE = Timing(gather_seconds=0, patience_seconds=1e-9, quorum=0)


class LocalFederation:
    def __init__(
        self,
        federation: Federation,
        method: Method,
        tasks: Sequence[Task],
        policy: Policy,
        device: torch.device,
        cache: Cache,
        epsilon: float | None = None,
        draw: int = 0,
    ) -> None:
        """The noise follows from the federation's seed and from `draw`, so that a simulation repeats."""
        self._methods = {federation.method: method}
        self.store = Store()
        # A network alone is there to show its forgetting, which the gate would hide.
        self.store.put(federation.replace(gated=not all(issubclass(head, Network) for head in method.heads)))
        self.store.put(AT_ONCE)
        for task in tasks:
            self.store.put(task, task.name)
        self.registries: dict[str, BatchRegistry] = {}
        self.sites: dict[str, Site] = {}
        self.impostors: dict[str, type[Site]] = {}
        """Sites that misbehave, for tests and benchmarks."""
        self._identities: dict[str, bytes] = {}
        self._roster: dict[str, Connection] = {}
        self._apps: dict[int, ClientApp] = {}
        self.grid = LocalGrid(self._apps)
        self._profile = Profile(name="", seed=federation.seed, epsilon=epsilon, **dict(policy))
        self._device, self.cache, self._draw = device, cache, draw

    def add(self, slides: Sequence[Slide], spec: FeatureSpec) -> None:
        """Give each slide to its site, which joins if it has not yet."""
        for name, of_site in grouped(slides, "site").items():
            if name not in self.registries:
                (store := Store()).put(self._profile.replace(name=name))
                self.join(store)
            for task, of_task in grouped(of_site, "task").items():
                self.registries[name].add(task, of_task, spec)

    def join(self, store: Store, folder: Path = Path(), identity: bytes | None = None) -> None:
        """A site that has joined before starts again, as after a crash."""
        name = store.require(Profile).name
        identity = self._identities[name] = identity or self._identities.get(name) or new_key()
        self.store.put(Member(name=name, public_key=public_key_of(identity)), name)
        seed = derive_seed(self._profile.seed, "noise", self._draw, name, len(store.keys(AuditEntry)))
        site = self.impostors.get(name, Site)(store, self._methods, self.cache, self._device, identity, folder, seed)
        node_id = self._roster[name].node_id if name in self._roster else COORDINATOR_NODE + len(self._apps) + 1
        self._apps[node_id] = build_client_app(site)
        self.sites[name], self.registries[name] = site, site.registry
        self._roster[name] = Connection(node_id, "the start")

    def overhear(self, listener: Callable[[str, bytes, bytes], None]) -> None:
        """Tell `listener` of each site, request and reply."""
        deliver = self.grid.deliver

        def overheard(request: bytes) -> bytes:
            reply, node = deliver(request), from_wire(request).metadata.dst_node_id
            listener(
                next(site for site, connection in self._roster.items() if connection.node_id == node), request, reply
            )
            return reply

        vars(self.grid)["deliver"] = overheard

    def settle(self, on_round: Callable[[int], None] = lambda _: None, away: Collection[str] = ()) -> Model | None:
        """Run until no batch waits, and give the newest release."""

        def roster() -> dict[str, Connection | None]:
            admitted = (member.name for member in self.store.all(Member) if not member.revoked)
            return {site: None if site in away else self._roster.get(site) for site in admitted}

        app = build_server_app(self.store, self._methods, roster, on_round)
        app(self.grid, context_of(COORDINATOR_NODE, {UNTIL_IDLE: True}))
        return self.store.get(Model, self.store.last(Model))
