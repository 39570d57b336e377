"""Records that hold tensors. As bytes they are safetensors files, so reading one never runs code."""

import json
import math
from collections.abc import Mapping
from typing import Any, ClassVar, Self, TypeVar

import safetensors.torch
import torch
from pydantic import ConfigDict, PlainSerializer, PlainValidator

from fedslide.common.runtime.devices import sent
from fedslide.common.runtime.errors import installed
from fedslide.common.storage.records import Record

TENSOR, KIND = "$tensor", "$kind"


class TensorRecord(Record):
    model_config = ConfigDict(arbitrary_types_allowed=True)

    def to_bytes(self) -> bytes:
        tensors: dict[str, torch.Tensor] = {}
        outline = _set_tensors_aside(self.model_dump(), "", tensors)
        return safetensors.torch.save(tensors, metadata={"fedslide": json.dumps(outline)})

    def replace(self, **changes: object) -> Self:
        """It keeps no cached property, which came from the old fields."""
        copy = super().replace(**changes)
        for name in vars(copy).keys() - type(self).model_fields.keys():
            del vars(copy)[name]
        return copy

    def to(self, device: torch.device) -> Self:
        return self.replace(**{name: _moved(value, device) for name, value in self})

    def is_finite(self) -> bool:
        return is_finite(self.model_dump())

    @classmethod
    def from_bytes(cls, data: bytes) -> Self:
        tensors = safetensors.torch.load(data)
        # The library reads metadata only from files. The format: 8 bytes of length, then a JSON header.
        header = json.loads(data[8 : 8 + int.from_bytes(data[:8], "little")])
        outline = header["__metadata__"]["fedslide"]
        return cls.model_validate(json.loads(outline, object_hook=lambda d: tensors[d[TENSOR]] if TENSOR in d else d))


class Kinded(TensorRecord):
    """A record of one of several kinds, which a table names."""

    kind: ClassVar[str]


K = TypeVar("K", bound=Kinded)
WITH_KIND = PlainSerializer(lambda record: {KIND: record.kind, **record.model_dump()})


def one_of(table: Mapping[str, type[K]], what: str) -> PlainValidator:
    """For a field that holds any of a table's kinds. It goes with `WITH_KIND`."""

    def read(value: Any) -> Any:
        if isinstance(value, Kinded):
            return value
        fields = dict(value)
        return installed(table, fields.pop(KIND), what).model_validate(fields)

    return PlainValidator(read)


def is_finite(value: Any) -> bool:
    """Of a tensor, or of all those in nested containers."""
    if isinstance(value, torch.Tensor):
        # The extremes show any NaN or infinity, in one pass and with no tensor in between.
        is_usual = value.numel() and value.dtype == torch.float32
        return all(map(math.isfinite, value.aminmax())) if is_usual else bool(value.double().isfinite().all())
    return (
        all(map(is_finite, value.values() if isinstance(value, dict) else value))
        if isinstance(value, dict | list | tuple)
        else True
    )


def check_tensor(name: str, tensor: torch.Tensor, *shape: int, dtype: torch.dtype = torch.float32) -> None:
    """For what comes from the other side of the network."""
    if tensor.dtype != dtype or tensor.shape != shape:
        raise ValueError(f"{name} has the wrong type or shape")
    if not is_finite(tensor):
        raise ValueError(f"{name} is not finite")


def _moved(value: Any, device: torch.device) -> Any:
    if isinstance(value, torch.Tensor):
        return sent(value, device)
    if isinstance(value, TensorRecord):
        return value.to(device)
    if isinstance(value, dict):
        return {key: _moved(item, device) for key, item in value.items()}
    return tuple(_moved(item, device) for item in value) if type(value) is tuple else value


def _set_tensors_aside(value: Any, path: str, tensors: dict[str, torch.Tensor]) -> Any:
    if isinstance(value, torch.Tensor):
        name = path.removeprefix(".")
        # safetensors refuses views that share memory. A lone tensor, such as a round's weights, is spared the copy.
        tensors[name] = value.detach().to("cpu", copy=bool(tensors)).contiguous()
        return {TENSOR: name}
    if isinstance(value, dict):
        path = value[KIND] if path.startswith(".heads.") and KIND in value else path  # As in `network.weights.*`.
        return {key: _set_tensors_aside(item, f"{path}.{key}", tensors) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_set_tensors_aside(item, f"{path}.{index}", tensors) for index, item in enumerate(value)]
    return value
