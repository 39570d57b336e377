"""Nothing here opens a connection."""

import os

import httpx
import pytest

from fedslide import InputError
from fedslide.common.runtime.proxies import proxy_for, proxy_settled

PROXY = "http://127.0.0.1:3128"


@pytest.mark.parametrize(
    ("exempt", "address", "is_direct"),
    [
        ("*.example.org", "fed.example.org:8443", True),
        (".example.org", "fed.example.org:8443", True),
        ("localhost; EXAMPLE.org", "fed.example.org:8443", True),
        ("ample.org", "fed.example.org:8443", False),
        ("fed.example.org:443", "fed.example.org:8443", False),
        ("10.0.0.0/8", "10.1.2.3:8443", True),
        ("10.0.0.0/16", "10.1.2.3:8443", False),
        ("10.1.*", "10.1.2.3:8443", True),
        ("localhost,[::1]", "[::1]:8443", True),
        ("fd00::/8", "[fd00::7]:8443", True),
        ("*", "fed.example.org:8443", True),
    ],
)
def test_exemptions(exempt, address, is_direct):
    assert (proxy_for(f"https://{address}", {"HTTPS_PROXY": PROXY, "NO_PROXY": exempt}) is None) == is_direct


@pytest.mark.parametrize("value", ["127.0.0.1:3128", "socks://127.0.0.1:1080/", " HTTP://me:secret@127.0.0.1:3128 "])
def test_the_http_library_is_given_only_what_it_understands(monkeypatch, value):
    monkeypatch.setenv("ALL_PROXY", value)
    monkeypatch.setenv("NO_PROXY", "[::1],10.0.0.0/8,*.example.org")
    with proxy_settled("https://127.0.0.1:8443"), httpx.Client() as client:
        assert any(client._mounts.values())
    assert os.environ["ALL_PROXY"] == value and "[::1]" in os.environ["NO_PROXY"]


@pytest.mark.parametrize("value", ["socks4://me:secret@127.0.0.1:1080", "http://127.0.0.1:port", "http://"])
def test_one_that_cannot_be_used_is_named_without_its_value(value):
    with pytest.raises(InputError, match=r"^all_proxy is no proxy") as caught:
        proxy_for("https://127.0.0.1:8443", {"all_proxy": value})
    assert "secret" not in str(caught.value)
