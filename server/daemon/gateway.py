"""The coordinator's one open port. It ends TLS, and lets admitted sites reach the Fleet API and nothing else.

The SuperLink serves its Control API, which has no authentication, on the same port as the Fleet API.
"""

import asyncio
import sys
import time
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

import httpx
import uvicorn
from starlette.applications import Starlette
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from fedslide.common.daemon.identity import signer
from fedslide.common.daemon.state_folder import open_store
from fedslide.common.exchange.flower_private import PASSWORD_HEADER, Control, deactivation
from fedslide.common.exchange.joining import GREETING_PATH, Greeting, software, split_address
from fedslide.common.runtime import limits
from fedslide.server.daemon.folder import CERTIFICATE, KEY, SIDE
from fedslide.server.daemon.rate_limit import RateLimit
from fedslide.server.history.records import Member, catalogue

FLEET_CALLS = {
    "activate-node",
    "deactivate-node",
    "send-node-heartbeat",
    "pull-messages",
    "push-messages",
    "get-run",
    "get-fab",
    "push-object",
    "pull-object",
    "confirm-message-received",
}
LARGEST_BODY = 6 << 20  # Flower sends arrays in pieces of 5 MB.
HOLD_SECONDS = 20  # A node gives up on a request after 30.
DOORBELL = "doorbell"


class Gateway:
    def __init__(self, folder: Path, link_port: int, secret: bytes) -> None:
        self._store, self._doorbell = open_store(folder, SIDE), folder / DOORBELL
        self._control, self._software = Control(link_port, secret), software()
        self._sites = RateLimit(limits.SITE_REQUESTS, limits.SITE_BURST)
        self._strangers = RateLimit(limits.STRANGER_REQUESTS, limits.STRANGER_BURST)
        self._link = httpx.AsyncClient(
            base_url=f"http://127.0.0.1:{link_port}/v1/fleet/",
            timeout=60,
            headers={PASSWORD_HEADER: secret.decode()},
            limits=httpx.Limits(keepalive_expiry=2),
            trust_env=False,
        )
        self.app = Starlette(
            routes=[Route(GREETING_PATH, self._greet), Route("/v1/fleet/{call}", self._relay, methods=["POST"])]
        )
        self.app.router.redirect_slashes = False

    def _admitted_key(self, request: Request) -> str | None:
        key = signer(request.headers)
        return (
            key if any(member.public_key == key and not member.revoked for member in self._store.all(Member)) else None
        )

    def _too_often(self, request: Request, key: str | None) -> Response | None:
        """Strangers are counted by address, and apart from admitted sites, which they must not crowd out."""
        if self._sites.allows(key) if key else self._strangers.allows(request.client.host if request.client else ""):
            return None
        # A node tries again after a 503, and would end on a 429.
        is_node = key is not None and request.url.path != GREETING_PATH
        return Response("Too many requests. Try again in a second.", 503 if is_node else 429, {"retry-after": "1"})

    async def _greet(self, request: Request) -> Response:
        if refusal := self._too_often(request, key := self._admitted_key(request)):
            return refusal
        offered = catalogue(self._store) if key else None
        greeting = Greeting(software=self._software, time=time.time(), catalogue=offered)
        return Response(greeting.to_bytes(), media_type="application/json")

    async def _relay(self, request: Request) -> Response:
        call = request.path_params["call"]
        if call not in FLEET_CALLS:
            return Response(status_code=404)
        if refusal := self._too_often(request, key := self._admitted_key(request)):
            return refusal
        if key is None:
            return Response(status_code=401)
        if (
            int(request.headers.get("content-length", LARGEST_BODY + 1)) > LARGEST_BODY
            or "transfer-encoding" in request.headers
        ):
            return Response(f"A request may have up to {LARGEST_BODY} bytes.", 413)
        body, headers = await request.body(), _passed_on(request.headers.items())
        try:
            if call == "activate-node" and not await self._make_way(key, headers):
                return Response(status_code=503)
            deadline = time.monotonic() + HOLD_SECONDS
            while True:
                rung = self._last_ring()
                answer = await self._link.post(call, content=body, headers=headers)
                # A node that is told "no message" sleeps for 3 s, so that answer is held back while one may come.
                is_idle = call == "pull-messages" and answer.is_success and not answer.content
                if not is_idle or not await self._rings(rung, deadline) or await request.is_disconnected():
                    return Response(answer.content, answer.status_code, _passed_on(answer.headers.items()))
        except httpx.TransportError:
            return Response(status_code=503)  # The SuperLink is starting. Nodes try again.

    async def _make_way(self, key: str, headers: dict[str, str]) -> bool:
        """A killed node counts as online for a minute, and Flower would refuse its successor until then."""
        node = (await asyncio.to_thread(self._control.nodes)).get(key)
        if node and node.online_since:
            await self._link.post("deactivate-node", content=deactivation(node.id), headers=headers)
        return node is not None

    def _last_ring(self) -> int:
        with suppress(FileNotFoundError):
            return self._doorbell.stat().st_mtime_ns
        return 0

    async def _rings(self, since: int, deadline: float) -> bool:
        """Wait for the ServerApp to push messages."""
        while self._last_ring() == since:
            if time.monotonic() > deadline:
                return False
            await asyncio.sleep(0.02)
        return True


def _passed_on(headers: Iterable[tuple[str, str]]) -> dict[str, str]:
    return {name: value for name, value in headers if name in ("content-type", "accept") or name.startswith("flwr-")}


def main(folder: Path, listen: str, link_port: int, secret_file: Path) -> None:
    host, port = split_address(listen)
    uvicorn.run(
        Gateway(folder, link_port, secret_file.read_bytes()).app,
        host=host,
        port=port,
        ssl_certfile=folder / CERTIFICATE,
        ssl_keyfile=folder / KEY,
        log_level="critical",
        server_header=False,
        timeout_graceful_shutdown=1,
        timeout_keep_alive=30,
    )


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2], int(sys.argv[3]), Path(sys.argv[4]))
