"""`site run`: the SuperNode, the worker, the extractor and the home model's process, under one supervisor."""

import logging
from pathlib import Path

from fedslide.client.batches.records import Trouble
from fedslide.client.daemon.folder import SiteFolder
from fedslide.client.privacy.budget import open_counter
from fedslide.common.daemon.state_folder import new_secret
from fedslide.common.daemon.supervisor import Child, free_port, only_daemon, supervise

log = logging.getLogger(__name__)


def run(folder: Path, device: str) -> None:
    site = SiteFolder(folder)
    if device not in ("auto", "cpu"):  # Checking a GPU loads PyTorch, which the supervisor otherwise does without.
        from fedslide.common.runtime.devices import choose_devices

        choose_devices(device)
    with only_daemon(site.path):
        open_counter(site.store, site.key)
        for trouble in ("request", "bags"):
            site.store.delete(Trouble, trouble)
        port, secret = free_port(), new_secret(site.path)
        log.info("The site %s is running.", site.registry.profile.name)
        children = [
            Child("SuperNode", "fedslide.client.daemon.supernode", [site.path, port, secret], talks_outwards=True),
            Child(
                "worker", "fedslide.client.daemon.worker", [site.path, port, secret, device], takes_down=["SuperNode"]
            ),
            Child("extractor", "fedslide.client.daemon.extractor", [site.path, device], talks_outwards=True),
            Child("home model", "fedslide.client.daemon.home", [site.path, device]),
        ]
        supervise(site.path, children)
