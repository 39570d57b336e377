"""The Flower `ServerApp`: the same one in a simulation and in a real federation."""

from collections.abc import Callable

from flwr.app import Context
from flwr.serverapp import Grid, ServerApp

from fedslide.common.methods.protocol import Methods
from fedslide.common.store import Store
from fedslide.server.coordinator import Coordinator
from fedslide.server.link import Link


def build_server_app(store: Store, methods: Methods, on_round: Callable[[int], None] = lambda _: None) -> ServerApp:
    """An app that runs stages until no site has a batch waiting."""
    app = ServerApp()

    @app.main()
    def main(grid: Grid, context: Context) -> None:
        coordinator = Coordinator(store, Link(grid, store), methods, on_round)
        while coordinator.work():
            pass

    return app
