"""Flower's SuperNode, started once the coordinator is ready for this site. It is the only way out of the site."""

import logging
import sys
import time
from pathlib import Path

from fedslide.client.batches.records import Trouble
from fedslide.client.daemon.contact import ContactError, greet
from fedslide.client.daemon.folder import AUTHORITY, KEY, SiteFolder
from fedslide.common.daemon.supervisor import become, start_logging
from fedslide.common.exchange.flower_private import tune_node
from fedslide.common.runtime.proxies import proxy_settled

log = logging.getLogger("fedslide.client.daemon.supernode")
RETRY_SECONDS = 2


def wait_for_coordinator(site: SiteFolder) -> None:
    reported = None
    while True:
        try:
            greet(site)
        except ContactError as error:
            if error.check != reported:
                log.warning("%s", error)
                site.store.put(Trouble(text=str(error)), "contact")
                reported = error.check
            time.sleep(RETRY_SECONDS)
        else:
            site.store.delete(Trouble, "contact")
            log.info("Connecting to %s.", site.invitation.address)
            return


def main(folder: Path, port: str, secret_file: str) -> None:
    start_logging()
    site = SiteFolder(folder)
    wait_for_coordinator(site)
    tune_node()
    with proxy_settled(f"https://{site.invitation.address}"):
        become(
            "flower-supernode",
            *("--superlink", site.invitation.address, "--root-certificates", folder / AUTHORITY),
            *("--auth-supernode-private-key", folder / KEY),
            # With process isolation the node starts nothing, and so never runs a bundle that it is sent.
            *("--isolation", "process", "--superexec-auth-secret-file", secret_file),
            *("--host", "127.0.0.1", "--port", port),
            # Flower's pauses between tries grow long. Starting over finds a restarted coordinator sooner.
            *("--max-wait-time", 15),
        )


if __name__ == "__main__":
    main(Path(sys.argv[1]), *sys.argv[2:])
