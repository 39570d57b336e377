"""What a coordinator and a site exchange outside Flower: the invitation, the request to join, and the greeting."""

import re
from importlib.metadata import version
from typing import Annotated, NamedTuple

from pydantic import AfterValidator, StringConstraints

from fedslide.common.encoders.feature_spec import FeatureSpec, Origin
from fedslide.common.storage.records import Record
from fedslide.common.tasks.task import Task

GREETING_PATH = "/v1/fedslide/greeting"


class Address(NamedTuple):
    host: str
    port: int


def split_address(address: str) -> Address:
    found = re.fullmatch(r"(?:\[([0-9a-fA-F:]+)\]|([A-Za-z0-9][A-Za-z0-9._-]*)):(\d{1,5})", address)
    if not found or not 0 < int(found[3]) < 65536:
        raise ValueError(f"{address!r} is not HOST:PORT, such as fed.example.org:8443")
    return Address(found[1] or found[2], int(found[3]))


def _checked_address(address: str) -> str:
    split_address(address)
    return address


def _checked_name(name: str) -> str:
    if not re.fullmatch(r"\w[\w .-]{0,63}", name):
        raise ValueError("a site's name has up to 64 letters, digits, spaces, dots, hyphens and underscores")
    return name


HostAndPort = Annotated[str, AfterValidator(_checked_address)]
SiteName = Annotated[str, StringConstraints(strip_whitespace=True), AfterValidator(_checked_name)]


def software() -> str:
    """The versions that both sides must share. Patch releases may differ."""
    return ", ".join(f"{name} {'.'.join(version(name).split('.')[:2])}" for name in ("fedslide", "flwr"))


class Invitation(Record):
    address: HostAndPort
    seed: int
    authority: str
    """The PEM certificate that the coordinator's must descend from. A site trusts no other."""
    features: Origin


class JoinRequest(Record):
    name: SiteName
    federation: str
    """The fingerprint of the invitation's authority."""
    public_key: str


class Catalogue(Record):
    """What the coordinator accepts."""

    tasks: tuple[Task, ...] = ()
    spec: FeatureSpec | None = None
    """None until the first batch has fixed it."""


class Greeting(Record):
    software: str
    time: float
    catalogue: Catalogue | None
    """Only for a site that is admitted."""
