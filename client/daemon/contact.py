"""Greeting the coordinator, and saying exactly why it cannot be reached."""

import ssl
import time
from collections.abc import Iterator

import httpx
import socksio

from fedslide.client.daemon.folder import REQUEST, SiteFolder
from fedslide.common.daemon.identity import MOST_AHEAD, MOST_BEHIND, signed_headers
from fedslide.common.exchange.joining import GREETING_PATH, Catalogue, Greeting, software
from fedslide.common.runtime.errors import InputError
from fedslide.common.runtime.proxies import Proxy, proxy_for

CHECKS = ("coordinator", "certificate", "version", "clock", "admission")


class ContactError(Exception):
    def __init__(self, check: str, text: str) -> None:
        super().__init__(text)
        self.check = check


def greet(site: SiteFolder, timeout: float = 10) -> Catalogue:
    """The coordinator's catalogue, or the first of `CHECKS` that fails. The usual proxy variables are honoured."""
    address, trusted = site.invitation.address, ssl.create_default_context(cadata=site.invitation.authority)
    try:
        proxy = proxy_for(f"https://{address}")
    except InputError as error:
        raise ContactError("coordinator", str(error)) from None
    try:
        with httpx.Client(verify=trusted, timeout=timeout, proxy=proxy and proxy.url, trust_env=False) as client:
            sent = time.time()
            answer = client.get(f"https://{address}{GREETING_PATH}", headers=signed_headers(site.key))
            received = time.time()
    except (httpx.HTTPError, httpx.InvalidURL, socksio.SOCKSError) as error:
        raise _unreachable(address, error, proxy) from None
    if answer.status_code == httpx.codes.TOO_MANY_REQUESTS:
        raise ContactError(
            "coordinator", f"The coordinator at {address} has had too many requests from here. Wait a minute."
        )
    try:
        stated = answer.raise_for_status().json()
        theirs = str(stated["software"])
    except (httpx.HTTPError, ValueError, KeyError, TypeError):
        raise ContactError(
            "coordinator", f"What answers at {address} is not a fedslide coordinator. Check the address."
        ) from None
    if theirs != software():
        raise ContactError(
            "version",
            f"Version mismatch: the coordinator runs {theirs!r}, and this site {software()!r}. Install the same.",
        )
    greeting = Greeting.model_validate(stated)
    if sent - greeting.time > MOST_AHEAD - 1 or greeting.time - received > MOST_BEHIND - 10:
        skew = sent - greeting.time
        raise ContactError(
            "clock",
            f"Clock skew: this machine is {abs(skew):.0f} s {'ahead of' if skew > 0 else 'behind'} the coordinator, "
            "which refuses its signatures. Switch on time synchronisation (NTP) on both.",
        )
    if greeting.catalogue is None:
        raise ContactError(
            "admission",
            f"This site's key is not admitted yet, or was revoked. Send {site.path / REQUEST} to the consortium lead.",
        )
    site.registry.hear(greeting.catalogue)
    return greeting.catalogue


def _unreachable(address: str, error: Exception, proxy: Proxy | None) -> ContactError:
    for cause in _causes(error):
        if isinstance(cause, ssl.SSLCertVerificationError):
            if cause.verify_code == 9:  # Not yet valid.
                return ContactError(
                    "clock", "Clock skew: this machine's date is before the certificate's. Set its clock."
                )
            return ContactError(
                "certificate",
                f"Wrong certificate: {address} is not the coordinator that the invitation names "
                f"({cause.verify_message}). Ask the consortium lead whether it has changed, and exempt that address "
                "from any proxy that inspects TLS.",
            )
    route = f" through the proxy in {proxy.variable}" if proxy else ""
    return ContactError(
        "coordinator",
        f"The coordinator at {address} is unreachable{route} ({error or type(error).__name__}). Check that it runs, "
        f"that outgoing connections to that port are allowed, and {proxy.variable if proxy else 'HTTPS_PROXY'}.",
    )


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    while error:
        yield error
        error = error.__cause__ or error.__context__
