"""Every use of Flower beyond its public API. Contract tests cover each one, and the minor version is pinned."""

from flwr.app import Message
from flwr.common.serde import message_from_proto, message_to_proto
from flwr.proto.message_pb2 import Message as ProtoMessage
from flwr.supercore.run import Run
from flwr.supercore.task_identity import TaskIdentity

__all__ = ["Run", "from_wire", "set_identity", "to_wire"]


def set_identity(run_id: int, node_id: int, task_id: int = 0) -> None:
    """A `Message` cannot be made until these are set, which Flower's own runtime would do."""
    TaskIdentity.run_id, TaskIdentity.node_id, TaskIdentity.task_id = run_id, node_id, task_id


def to_wire(message: Message, message_id: str) -> bytes:
    proto = message_to_proto(message)
    proto.metadata.message_id = message_id
    return bytes(proto.SerializeToString())


def from_wire(data: bytes) -> Message:
    return message_from_proto(ProtoMessage.FromString(data))
