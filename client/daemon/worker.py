"""The long-lived process that answers each message with the installed `ClientApp`."""

import logging
import sys
import time
from pathlib import Path

from flwr.app import Context, Error, Message

from fedslide.client.cohorts.cache import Cache
from fedslide.client.daemon.folder import SiteFolder
from fedslide.client.exchange.app import build_client_app
from fedslide.client.exchange.site import Site
from fedslide.common.daemon import health
from fedslide.common.daemon.supervisor import start_logging
from fedslide.common.exchange.flower_private import Runtime
from fedslide.common.exchange.messages import Fault, Poll
from fedslide.common.methods.table import METHODS
from fedslide.common.runtime.devices import choose_devices

log = logging.getLogger("fedslide.client.daemon.worker")

BUSY_SECONDS = 10
# A SuperNode remembers every message that it has carried, so it is replaced now and then, while idle.
MESSAGES_TO_A_NODE = 5000


def main(folder: Path, port: int, secret_file: Path, device: str) -> None:
    start_logging()
    site = SiteFolder(folder)

    def note_trouble(error: Exception) -> None:
        when = time.strftime("%Y-%m-%d %H:%M:%S")
        text = f"At {when} a request failed: {type(error).__name__}: {error}"
        health.note(folder, health.REQUESTS, health.with_cause(text[:350]))

    app = build_client_app(
        Site(site.store, METHODS, Cache(), choose_devices(device)[0], site.key, site.path), note_trouble
    )

    def answer(message: Message, context: Context) -> Message:
        try:
            return app(message, context)
        except ValueError:  # A type of message that the app has no route for.
            return Message(Error(Fault.POLICY, ""), reply_to=message)

    runtime, answered, last_work = Runtime(port, secret_file.read_bytes()), 0, 0.0
    while True:
        kind = runtime.answer_next(answer)
        answered += kind is not None
        if kind not in (None, Poll.message_type):
            last_work, progress = time.monotonic(), site.registry.progress()
            stage = f"stage {progress.stage}, round {progress.round}, " if progress.stage > progress.release else ""
            log.info("Answered a %s request: %srelease %d.", str(kind).partition(".")[2], stage, progress.release)
        elif kind is None:
            is_busy = time.monotonic() - last_work < BUSY_SECONDS
            if answered > MESSAGES_TO_A_NODE and not is_busy:
                return
            time.sleep(0.03 if is_busy else 0.3)


if __name__ == "__main__":
    main(Path(sys.argv[1]), int(sys.argv[2]), Path(sys.argv[3]), sys.argv[4])
