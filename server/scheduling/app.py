"""The Flower `ServerApp`: the same one in a simulation and in a real federation."""

from collections.abc import Callable

from flwr.app import Context
from flwr.serverapp import Grid, ServerApp

from fedslide.common.methods.protocol import Methods
from fedslide.common.storage.store import Store
from fedslide.server.exchange.messenger import Messenger, Roster
from fedslide.server.scheduling.coordinator import Coordinator

UNTIL_IDLE = "until-idle"


def build_server_app(
    store: Store, methods: Methods, roster: Roster, on_round: Callable[[int], None] = lambda _: None
) -> ServerApp:
    """An app that goes on serving or, with `until-idle` in its run config, until no batch waits."""
    app = ServerApp()

    @app.main()
    def main(grid: Grid, context: Context) -> None:
        coordinator = Coordinator(store, Messenger(grid, roster, store), methods, on_round)
        if context.run_config.get(UNTIL_IDLE):
            coordinator.settle()
        else:
            coordinator.serve()

    return app
