"""`site run`: the SuperNode, the worker and the extractor, under one supervisor."""

import logging
from pathlib import Path

from fedslide.client.daemon.folder import SiteFolder, Trouble
from fedslide.common.daemon.state_folder import new_secret
from fedslide.common.daemon.supervisor import Child, free_port, only_daemon, supervise

log = logging.getLogger(__name__)


def run(folder: Path, device: str) -> None:
    site = SiteFolder(folder)
    if device not in ("auto", "cpu"):  # Checking a GPU loads PyTorch, which the supervisor otherwise does without.
        from fedslide.common.runtime.devices import choose_devices

        choose_devices(device)
    with only_daemon(site.path):
        site.store.delete(Trouble, "request")
        port, secret = free_port(), new_secret(site.path)
        log.info("The site %s is running.", site.registry.profile.name)
        children = [
            Child("SuperNode", "fedslide.client.daemon.supernode", [site.path, port, secret], talks_outwards=True),
            Child(
                "worker", "fedslide.client.daemon.worker", [site.path, port, secret, device], takes_down=["SuperNode"]
            ),
            Child("extractor", "fedslide.client.daemon.extractor", [site.path, device]),
        ]
        supervise(site.path, children)
