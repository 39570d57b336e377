"""Which proxy a connection takes. The HTTP library knows few of the forms that people write, and crashes on some."""

import ipaddress
import os
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from fnmatch import fnmatchcase
from typing import NamedTuple
from urllib.parse import urlsplit

from fedslide.common.runtime.errors import InputError

SCHEMES = {"http": "http", "https": "https", "socks": "socks5h", "socks5": "socks5", "socks5h": "socks5h"}


class Proxy(NamedTuple):
    variable: str
    url: str


def proxy_for(url: str, environment: Mapping[str, str] = os.environ) -> Proxy | None:
    target = urlsplit(url)
    names = (spelled for name in (f"{target.scheme}_proxy", "all_proxy") for spelled in (name, name.upper()))
    variable = next((name for name in names if environment.get(name, "").strip()), None)
    exempt = re.split(r"[\s,;|]+", f"{environment.get('no_proxy', '')},{environment.get('NO_PROXY', '')}".lower())
    port = target.port or (443 if target.scheme == "https" else 80)
    if variable is None or any(_covers(entry, target.hostname or "", port) for entry in exempt if entry):
        return None
    scheme, _, rest = environment[variable].strip().rpartition("://")
    with suppress(ValueError, KeyError):
        if (proxy := urlsplit(f"{SCHEMES[scheme.lower() or 'http']}://{rest}")).hostname and proxy.port != 0:
            return Proxy(variable, proxy.geturl())
    # Its value may hold a password.
    raise InputError(f"{variable} is no proxy that can be used. Write it as http://HOST:PORT or socks5://HOST:PORT.")


def _covers(entry: str, host: str, port: int) -> bool:
    found = re.fullmatch(r"(?:\w+://)?(?:\[(.+)\](/\d+)?|([^:]+))(?::(\d+))?/?", entry)
    name = (found[1] + (found[2] or "") if found[1] else found[3]) if found else entry
    if found and found[4] and int(found[4]) != port:
        return False
    with suppress(ValueError):
        return ipaddress.ip_address(host) in ipaddress.ip_network(name, strict=False)
    name, host = name.removeprefix("*.").strip("./"), host.rstrip(".")
    return fnmatchcase(host, name) or fnmatchcase(host, f"*.{name}")


def without_proxies(environment: Mapping[str, str]) -> dict[str, str]:
    return {name: value for name, value in environment.items() if not re.fullmatch(r"(?i)(https?|all|no)_proxy", name)}


@contextmanager
def proxy_settled(url: str) -> Iterator[None]:
    """For a library that reads the variables itself: they say only what holds for this address."""
    proxy, before = proxy_for(url), dict(os.environ)
    for name in before.keys() - without_proxies(before).keys():
        del os.environ[name]
    os.environ.update({"ALL_PROXY": proxy.url} if proxy else {})
    try:
        yield
    finally:
        os.environ.pop("ALL_PROXY", None)
        os.environ.update(before)
