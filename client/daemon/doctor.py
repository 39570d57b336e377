"""`site doctor`: each thing that can stop a site, checked apart."""

import shutil
import sqlite3
from importlib.util import find_spec
from pathlib import Path
from typing import Literal, NamedTuple

from fedslide.client.daemon.contact import CHECKS, ContactError, greet
from fedslide.client.daemon.folder import SiteFolder
from fedslide.common.runtime.errors import InputError
from fedslide.common.runtime.gpu_fault import gpu_fault, has_nvidia_gpu

LEAST_FREE_BYTES = 1 << 30


class Finding(NamedTuple):
    check: str
    state: Literal["ok", "FAILED", "unused", "not checked"]
    text: str = ""


def diagnose(folder: Path) -> list[Finding]:
    try:
        site = SiteFolder(folder)
        gpu = [Finding("gpu", "unused" if fault else "ok", fault or "") for fault in [gpu_fault()] if has_nvidia_gpu()]
        return [*_check_contact(site), _check_encoder(site), _check_disk(folder), *gpu]
    except sqlite3.OperationalError:  # On a disk that is quite full, the store does not even open.
        if (disk := _check_disk(folder)).state == "ok":
            raise
        return [*(Finding(check, "not checked") for check in (*CHECKS, "encoder")), disk]


def _check_contact(site: SiteFolder) -> list[Finding]:
    try:
        greet(site)
    except ContactError as error:
        index = CHECKS.index(error.check)
        return [
            *(Finding(check, "ok") for check in CHECKS[:index]),
            Finding(error.check, "FAILED", str(error)),
            *(Finding(check, "not checked") for check in CHECKS[index + 1 :]),
        ]
    return [Finding(check, "ok") for check in CHECKS]


def _check_encoder(site: SiteFolder) -> Finding:
    if site.expected.tiling is None:
        return Finding("encoder", "ok", f"None is needed: the bags come from {site.expected.encoder}.")
    try:
        encoder = site.recipe().encoder
    except InputError as error:
        return Finding("encoder", "FAILED", f"Missing encoder: {error}")
    if encoder.needs_timm and not find_spec("timm"):
        return Finding("encoder", "FAILED", f"Missing encoder: {encoder.name} needs fedslide's timm extra. Install it.")
    return Finding("encoder", "ok", f"{encoder.name} ({encoder.licence})")


def _check_disk(folder: Path) -> Finding:
    free = shutil.disk_usage(folder).free
    if free < LEAST_FREE_BYTES:
        return Finding("disk", "FAILED", f"Full disk: {free >> 20} MB are free under {folder}. Free at least 1 GB.")
    return Finding("disk", "ok", f"{free >> 30} GB free")
