"""The process that refreshes the home model, apart from the one that answers the coordinator."""

import logging
import sys
import time
from pathlib import Path

from fedslide.client.batches.records import Trouble
from fedslide.client.daemon.folder import SiteFolder
from fedslide.client.home.basis import is_stale
from fedslide.common.daemon.supervisor import start_logging

log = logging.getLogger("fedslide.client.daemon.home")
RETRY_SECONDS = 60


def main(folder: Path, device: str) -> None:
    """Wait for a change, refresh and end, which gives the memory back."""
    start_logging()
    site = SiteFolder(folder)
    while not is_stale(site.registry):
        time.sleep(1)
    from fedslide.client.cohorts.cache import Cache
    from fedslide.client.cohorts.loader import BagLoader
    from fedslide.client.home.refreshing import current_home
    from fedslide.common.runtime.devices import choose_devices

    try:
        current_home(site.registry, BagLoader(Cache(), site.path), choose_devices(device)[0])
    except Exception as error:  # Such as a full disk, which may pass.
        log.error("The home model cannot be refreshed: %r", error)
        site.store.put(Trouble(text=f"The home model cannot be refreshed: {error!r}"), "home")
        time.sleep(RETRY_SECONDS)
    else:
        site.store.delete(Trouble, "home")
        log.info("The home model is up to date.")


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2])
