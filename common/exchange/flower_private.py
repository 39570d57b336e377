"""Every use of Flower beyond its public API. The tests run each one, and the minor version is pinned."""

import hashlib
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from types import SimpleNamespace
from typing import Any, NamedTuple

import httpx
from cryptography.hazmat.primitives import constant_time
from flwr.app import Context, Message
from flwr.cli.build import build_fab_from_files
from flwr.common.constant import SubStatus
from flwr.common.serde import context_from_proto, message_from_proto, message_to_proto, run_from_proto
from flwr.proto import control_pb2, fleet_pb2, runtime_pb2
from flwr.proto.fab_pb2 import Fab
from flwr.proto.message_pb2 import Message as ProtoMessage
from flwr.serverapp import Grid
from flwr.supercore.constant import TaskType
from flwr.supercore.control.control_http_client import ControlHttpClient
from flwr.supercore.heartbeat import HeartbeatSender, make_task_heartbeat_fn_http
from flwr.supercore.inflatable.inflatable_utils import pull_and_inflate_object_from_tree, pull_objects
from flwr.supercore.interceptors import RuntimeTokenHttpInterceptor, SuperExecAuthHttpInterceptor
from flwr.supercore.protobuf.client import ProtobufCall, ProtobufClient, ProtobufRequestContext
from flwr.supercore.retry import make_simple_http_retry_invoker
from flwr.supercore.run import Run
from flwr.supercore.runtime import RuntimeHttpClient
from flwr.supercore.task_identity import TaskIdentity
from flwr.superlink.grid import HttpGrid
from flwr.supernode.runtime.run_clientapp import pull_task_input, push_message, push_task_output

__all__ = ["Control", "Node", "Run", "Runtime", "deactivation", "from_wire", "set_identity", "to_wire", "tune_node"]

PASSWORD_HEADER = "fedslide-secret"
# In seconds: for a whole message, for one of its pieces to leave a site, and for a daemon's own API to answer again.
LONGEST_TRANSFER, SLOWEST_UPLOAD, LOCAL_PATIENCE = 3600, 120, 60


def set_identity(run_id: int, node_id: int, task_id: int = 0) -> None:
    """A `Message` cannot be made until these are set, which Flower's own runtime would do."""
    TaskIdentity.run_id, TaskIdentity.node_id, TaskIdentity.task_id = run_id, node_id, task_id


def to_wire(message: Message, message_id: str) -> bytes:
    proto = message_to_proto(message)
    proto.metadata.message_id = message_id
    return bytes(proto.SerializeToString())


def from_wire(data: bytes) -> Message:
    return message_from_proto(ProtoMessage.FromString(data))


def deactivation(node_id: int) -> bytes:
    """The body of a Fleet API request that takes a node offline."""
    return bytes(fleet_pb2.DeactivateNodeRequest(node_id=node_id).SerializeToString())


class Node(NamedTuple):
    id: int
    online_since: str | None


class _Password(NamedTuple):
    secret: bytes

    def intercept(self, context: ProtobufRequestContext, call_next: ProtobufCall) -> httpx.Response:
        context.request.headers[PASSWORD_HEADER] = self.secret.decode()
        return call_next(context)


def guard_superlink(secret: bytes) -> None:
    """Call before a SuperLink starts. Every user of the machine can reach it, and its Control API asks nothing."""
    import uvicorn
    from starlette.responses import Response

    def run(app: Any, **options: Any) -> None:
        async def guarded(scope: Any, receive: Any, send: Any) -> None:
            given = dict(scope.get("headers", ())).get(PASSWORD_HEADER.encode(), b"")
            # The Runtime API checks the same secret itself, or a token that only the secret obtains.
            is_open = scope["type"] == "lifespan" or scope["path"].startswith("/v1/runtime/")
            allowed = is_open or constant_time.bytes_eq(given, secret)
            await (app if allowed else Response(status_code=401))(scope, receive, send)

        serve(guarded, **options)

    serve, uvicorn.run = uvicorn.run, run


class Control:
    """The Control API of a SuperLink on loopback."""

    def __init__(self, port: int, secret: bytes) -> None:
        self._client = ControlHttpClient.from_server_address(f"127.0.0.1:{port}", True, None, [_Password(secret)])

    def nodes(self) -> dict[str, Node]:
        """The registered nodes, by their PEM public keys."""
        listed = self._client.ListNodes(control_pb2.ListNodesRequest()).nodes_info
        return {
            node.public_key.decode(): Node(node.node_id, node.last_activated_at if node.status == "online" else None)
            for node in listed
            if node.status != "unregistered"
        }

    def register(self, public_key: str) -> None:
        self._client.RegisterNode(control_pb2.RegisterNodeRequest(public_key=public_key.encode()))

    def start_run(self, files: Mapping[str, bytes]) -> None:
        content, _ = build_fab_from_files(files)
        bundle = Fab(hash_str=hashlib.sha256(content).hexdigest(), content=content)
        self._client.StartRun(control_pb2.StartRunRequest(fab=bundle))


def _pull_promptly() -> None:
    """A message is announced a moment before its content arrives, and Flower would then wait a whole second."""
    for function in (pull_objects, pull_and_inflate_object_from_tree):
        assert function.__kwdefaults__ and "initial_backoff" in function.__kwdefaults__
        function.__kwdefaults__ |= {
            "initial_backoff": 0.02,
            "backoff_cap": 0.2,
            "max_time": LONGEST_TRANSFER,
            "max_tries_per_object": None,
        }


def tune_node() -> None:
    """Call before a SuperNode starts. It looks for a reply only twice a second, and gives 5 MB just 30 s to go out."""
    from flwr.supernode import start_client_internal

    _pull_promptly()
    vars(start_client_internal)["time"] = SimpleNamespace(
        sleep=lambda seconds: time.sleep(0.03 if seconds < 1 else seconds)
    )
    defaults = ProtobufClient.__init__.__kwdefaults__
    assert defaults and "timeout" in defaults
    defaults["timeout"] = httpx.Timeout(defaults["timeout"], write=SLOWEST_UPLOAD)


class _RingingGrid(HttpGrid):
    ring: Callable[[], None]

    def push_messages(self, messages: Iterable[Message]) -> Iterable[str]:
        ids = super().push_messages(list(messages))
        self.ring()
        return ids


class Runtime:
    """What `flower-superexec` does on a Runtime API, except that it never installs or runs the bundle."""

    def __init__(self, port: int, secret: bytes) -> None:
        self._address = f"127.0.0.1:{port}"
        guard = SuperExecAuthHttpInterceptor(
            master_secret=secret, protected_methods={"/flwr.proto.Runtime/AcquireTask"}
        )
        self._client = RuntimeHttpClient.from_server_address(self._address, True, None, [guard])
        _pull_promptly()

    def _acquire(self, kind: TaskType) -> str | None:
        with suppress(httpx.TransportError):  # The API is not up yet.
            return (
                str(self._client.AcquireTask(runtime_pb2.AcquireTaskRequest(supported_task_types=[kind])).token) or None
            )
        return None

    def _client_of(self, token: str) -> RuntimeHttpClient:
        retries = make_simple_http_retry_invoker()
        retries.max_time = LOCAL_PATIENCE
        interceptors = [RuntimeTokenHttpInterceptor(token)]
        return RuntimeHttpClient.from_server_address(self._address, True, None, interceptors, retry_invoker=retries)

    @contextmanager
    def _task(self, token: str) -> Iterator[RuntimeHttpClient]:
        with self._client_of(token) as client:
            heartbeat = HeartbeatSender(make_task_heartbeat_fn_http(client))
            heartbeat.start()
            try:
                yield client
            finally:
                if heartbeat.is_running:
                    heartbeat.stop()

    def answer_next(self, app: Callable[[Message, Context], Message]) -> str | None:
        """Answer a waiting message with `app`, and give its type. None if nothing waits."""
        if (token := self._acquire(TaskType.CLIENT_APP)) is None:
            return None
        with self._task(token) as client:
            message, context, _, _ = pull_task_input(client)
            push_message(client, app(message, context), context)
        with self._client_of(token) as client:
            push_task_output(client, context, SubStatus.COMPLETED, "")
        return message.metadata.message_type

    def serve_run(self, app: Callable[[Grid, Context], None], on_push: Callable[[], None]) -> None:
        """Run `app` as the ServerApp of the run that was just started."""
        token = self._acquire(TaskType.SERVER_APP)
        assert token is not None, "the SuperLink has no run waiting"
        with self._task(token) as client:
            given = client.PullTaskInput(runtime_pb2.PullTaskInputRequest())
            set_identity(given.run.run_id, given.context.node_id, given.task_id)
            grid = _RingingGrid(self._address, insecure=True, token=token)
            grid.ring = on_push
            grid.set_run(run_from_proto(given.run))
            app(grid, context_from_proto(given.context))
