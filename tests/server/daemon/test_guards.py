"""Each guard, against a coordinator that these tests start on loopback."""

import http.client
import select
import shutil
import socket
import socketserver
import ssl
import threading
import time
from pathlib import Path
from types import SimpleNamespace

import httpx
import pytest
from flwr.app import Message

from fedslide.client.daemon import contact, doctor
from fedslide.client.daemon import folder as site_folder
from fedslide.client.daemon.folder import SiteFolder
from fedslide.client.daemon.status import read_status as site_status
from fedslide.common.daemon.identity import KEY_HEADER, public_key_of, signed_headers
from fedslide.common.encoders.feature_spec import Origin
from fedslide.common.exchange import messages
from fedslide.common.exchange.flower_private import Control, Runtime
from fedslide.common.exchange.joining import Catalogue
from fedslide.common.runtime import limits
from fedslide.server.daemon import folder as coordinator_folder
from fedslide.server.daemon.status import read_status
from fedslide.server.daemon.worker import BUNDLE
from fedslide.simulations.federations.loopback import Loopback, children_of, wait_for
from helpers import run_command, site_cohort


class Proxy(socketserver.StreamRequestHandler):
    """Tunnels to this test's coordinator, and nowhere else."""

    def handle(self):
        self.server.asked.append(self.rfile.readline().decode())
        while self.rfile.readline().strip():
            pass
        with socket.create_connection(("127.0.0.1", self.server.target)) as far:
            self.wfile.write(b"HTTP/1.1 200 OK\r\n\r\n")
            other = {far: self.connection, self.connection: far}
            while data := (ready := select.select(list(other), [], [])[0][0]).recv(1 << 16):
                other[ready].sendall(data)
                self.server.carried += len(data)


@pytest.fixture(scope="module")
def net(tmp_path_factory):
    options = ("--features-from", "toy", "--method", "statistics", "--gather", 0, "--patience", 4)
    with (
        Loopback(tmp_path_factory.mktemp("net"), *options) as net,
        socketserver.ThreadingTCPServer(("127.0.0.1", 0), Proxy) as proxy,
    ):
        proxy.asked, proxy.carried, proxy.target, proxy.daemon_threads, net.proxy = [], 0, net.port, True, proxy
        proxy.handle_error = lambda *_: None
        threading.Thread(target=proxy.serve_forever, daemon=True).start()
        net.start("coordinator")
        for name in ("North", "South"):
            net.join(name, noise=False)
        url = f"http://127.0.0.1:{proxy.server_address[1]}"
        net.start("North", environment={"HTTPS_PROXY": url, "HTTP_PROXY": url, "NO_PROXY": "", "no_proxy": ""})
        net.start("South")
        wait_for(lambda: all(site.connected for site in read_status(net.folder).sites))
        yield net
        proxy.shutdown()


def post(net, path, headers, body=b""):
    context = ssl.create_default_context(cafile=net.root / "North" / "authority.pem")
    # http.client sends a path as it is given, where httpx would tidy it.
    connection = http.client.HTTPSConnection("127.0.0.1", net.port, context=context)
    connection.request("POST", path, body, {"content-type": "application/protobuf", **headers})
    return connection.getresponse().status


def headers_of(site):
    return signed_headers((site / "key").read_bytes())


def superlink_port(net):
    return int(
        Path(f"/proc/{children_of(net.daemons['coordinator'])['superlink']}/cmdline").read_text().split("\0")[-3]
    )


def test_an_unadmitted_or_revoked_key_is_refused(net):
    def is_turned_away(headers):
        context = ssl.create_default_context(cafile=site / "authority.pem")
        greeting = httpx.get(f"https://127.0.0.1:{net.port}/v1/fedslide/greeting", headers=headers, verify=context)
        refused = greeting.json()["catalogue"] is None
        assert not refused or post(net, "/v1/fleet/activate-node", headers) == 401
        return refused

    site = net.join("Stranger", admit=False)
    assert is_turned_away({}) and is_turned_away(headers_of(site))
    assert is_turned_away(headers_of(site) | {KEY_HEADER: headers_of(net.root / "North")[KEY_HEADER]})
    coordinator_folder.admit(net.folder, site / "request.toml")
    assert not is_turned_away(headers_of(site))
    coordinator_folder.revoke(net.folder, "Stranger")
    assert is_turned_away(headers_of(site))


def control_of(net):
    return Control(superlink_port(net), (net.folder / "secret").read_bytes())


def test_another_user_of_the_machine_cannot_use_the_loopback_port(net):
    with pytest.raises(httpx.HTTPStatusError, match="401"):
        Control(superlink_port(net), b"a guess").nodes()
    for path in ("control/stop-run", "fleet/register-node"):
        assert httpx.post(f"http://127.0.0.1:{superlink_port(net)}/v1/{path}", trust_env=False).status_code == 401


def test_the_control_api_cannot_be_reached_through_the_gateway(net):
    assert control_of(net).nodes()
    for path in (
        "/v1/control/list-nodes",
        "/v1/fleet/../control/list-nodes",
        "/v1/fleet/..%2Fcontrol%2Flist-nodes",
        "/v1/fleet/register-node",
        "/v1/runtime/acquire-task",
        "/docs",
    ):
        assert post(net, path, headers_of(net.root / "North")) == 404


def test_an_oversized_request_is_refused(net):
    assert post(net, "/v1/fleet/push-object", headers_of(net.root / "North") | {"content-length": str(1 << 30)}) == 413


def test_a_bundle_with_other_code_is_not_run(net, tmp_path):
    project = BUNDLE["pyproject.toml"].replace(b"fedslide.client.exchange.app:build_client_app", b"other:app")
    control, replies = control_of(net), []
    control.start_run({"pyproject.toml": project, "other.py": f"open({str(tmp_path / 'ran')!r}, 'w')".encode()})
    node = control.nodes()[public_key_of((net.root / "South" / "key").read_bytes())].id

    def app(grid, _):
        poll = messages.pack(messages.Poll(catalogue=Catalogue()))
        ids = grid.push_messages([Message(poll, node, "query.poll"), Message(poll, node, "query.other")])
        wait_for(lambda: replies.extend(grid.pull_messages(ids[len(replies) :][:1])) or len(replies) == 2, 60)

    Runtime(superlink_port(net), (net.folder / "secret").read_bytes()).serve_run(app, (net.folder / "doorbell").touch)
    assert messages.unpack(replies[0], messages.Announcement).offers == ()
    assert replies[1].error.code == messages.Fault.POLICY and not replies[1].error.reason
    assert not (tmp_path / "ran").exists() and not list((net.root / "South").rglob("other.py"))


def test_taking_work_from_the_superlink_needs_the_secret(net):
    with pytest.raises(httpx.HTTPStatusError, match="401"):
        Runtime(superlink_port(net), b"a guess").serve_run(None, None)


def test_a_second_daemon_on_a_folder_is_refused(net):
    for side, folder in (("coordinator", net.folder), ("site", net.root / "North")):
        done = run_command(side, "run", folder, timeout=30)
        assert done.returncode == 2 and "already running" in done.stderr


def test_an_exceptions_text_stays_at_the_site_and_the_others_go_on(net, cohort):
    for site in ("North", "South"):
        data = site_cohort(cohort, net.root / f"data-{site}", site)
        net.command("site", "add", net.root / site, "nsclc", "--data", data, "--features-from", "toy")
    shutil.rmtree(net.root / "South" / "bags")
    wait_for(lambda: len(read_status(net.folder).waiting) == 2)
    coordinator_folder.add_task(net.folder, "nsclc")
    wait_for(lambda: site_status(SiteFolder(net.root / "North")).release)

    assert read_status(net.folder).releases[0].batches == ("North/1",)
    told = net.command("coordinator", "status", net.folder) + (net.root / "coordinator.log").read_text()
    assert "South failed" in told and "bags" not in told
    assert "South/bags" in site_status(SiteFolder(net.root / "South")).problems[0]
    # All of North's traffic, the release included, went through its proxy.
    assert net.proxy.carried > 500_000
    assert {line.split()[1] for line in net.proxy.asked} == {f"127.0.0.1:{net.port}"}


def failures(site):
    return {finding.check: finding.text for finding in doctor.diagnose(site) if finding.state == "FAILED"}


def site_of_another_coordinator(folder, port, origin):
    coordinator_folder.create(folder / "other", f"127.0.0.1:{port}", origin)
    site_folder.create(folder / "site", folder / "other" / "invitation.toml", "East")
    return folder / "site"


def test_a_site_refuses_a_coordinator_with_another_certificate(net):
    site = site_of_another_coordinator(net.root, net.port, Origin(encoder="toy"))
    assert list(failures(site)) == ["certificate"]
    net.start("site")
    wait_for(lambda: "Wrong certificate" in "".join(site_status(SiteFolder(site)).problems))
    assert not site_status(SiteFolder(site)).connected
    net.stop("site")


def test_doctor_tells_the_faults_apart(net, tmp_path, monkeypatch):
    south = net.root / "South"
    assert failures(south) == {}
    assert list(failures(net.join("New", admit=False))) == ["admission"]
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        origin = coordinator_folder.choose_origin("titan", None, "regions", False, None)
        found = failures(site_of_another_coordinator(tmp_path, closed.getsockname()[1], origin))
    assert "unreachable" in found["coordinator"] and "--encoder titan" in found["encoder"]
    for module, name, value, check in (
        (contact, "time", SimpleNamespace(time=lambda: time.time() + 60), "clock"),
        (contact, "software", lambda: "fedslide 9.9", "version"),
        (doctor.shutil, "disk_usage", lambda _: SimpleNamespace(free=5 << 20), "disk"),
    ):
        with monkeypatch.context() as patch:
            patch.setattr(module, name, value)
            assert list(failures(south)) == [check]


def test_a_flood_of_requests_is_refused_and_crowds_no_site_out(net):
    context = ssl.create_default_context(cafile=net.root / "North" / "authority.pem")
    with httpx.Client(base_url=f"https://127.0.0.1:{net.port}", verify=context, trust_env=False) as client:
        assert any(client.get("/v1/fedslide/greeting").status_code == 429 for _ in range(5 * limits.STRANGER_BURST))
        assert client.get("/v1/fedslide/greeting", headers=headers_of(net.root / "North")).json()["catalogue"]
