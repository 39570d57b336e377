"""A device that is the CPU in disguise, and as strict as a GPU about which tensors and generators may meet."""

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

PRETEND = torch.device("hpu")
CPU = torch.device("cpu")
# These take tensors of both kinds on a GPU too.
MAY_MIX = {"copy_", "grad", "__set__", "_has_compatible_shallow_copy_type"}
INDEXING = {"__getitem__", "__setitem__"}
REAL_GENERATOR = torch.Generator


class WrongDeviceError(BaseException):
    """No handler in the product hides it."""


class Generator(REAL_GENERATOR):
    def __new__(cls, device=CPU):
        return super().__new__(cls)

    def __init__(self, device=CPU):
        self.is_pretend = torch.device(device) == PRETEND


def is_there(tensor):
    return tensor.layout == torch.strided and getattr(tensor.untyped_storage(), "is_pretend", False)


def put_there(result):
    for tensor in tree_leaves(result):
        if isinstance(tensor, torch.Tensor):
            tensor.untyped_storage().is_pretend = True
    return result


class PretendGPU(TorchFunctionMode):
    """A tensor is on it if its storage is marked, so views and parameters follow."""

    operations = 0

    def __torch_function__(self, function, _, arguments=(), options=None):
        options, name = dict(options or {}), function.__name__
        if name == "__get__":
            asked = function.__self__.__name__
            if asked in ("device", "is_cpu") and is_there(arguments[0]):
                return PRETEND if asked == "device" else False
            return function(*arguments)
        if name in ("to", "cpu"):
            device, dtype, *_ = torch._C._nn._parse_to(*arguments[1:]) if arguments[1:] else (None, None)
            return self._moved(arguments[0], CPU if name == "cpu" else device, dtype, options)
        tensors = [leaf for leaf in tree_leaves((arguments, options)) if isinstance(leaf, torch.Tensor)]
        there = any(map(is_there, tensors))
        if options.get("device") is not None:
            there = torch.device(options["device"]) == PRETEND
            options["device"] = CPU if there else options["device"]
        elif name in INDEXING:
            if there and not is_there(arguments[0]):
                raise WrongDeviceError("a tensor on the CPU has indices on the GPU")
        elif name in MAY_MIX:
            result = function(*arguments, **options)
            return put_there(result) if name == "grad" and all(map(is_there, tree_leaves(arguments[1]))) else result
        elif there and (name in ("numpy", "__array__") or any(t.dim() and not is_there(t) for t in tensors)):
            raise WrongDeviceError(f"{name} mixes the CPU and the GPU")
        if (generator := options.get("generator")) and getattr(generator, "is_pretend", False) != there:
            raise WrongDeviceError(f"{name} draws from another device's generator")
        self.operations += there
        result = function(*arguments, **options)
        return put_there(result) if there else result

    def _moved(self, tensor, device, dtype, options):
        there = is_there(tensor) if device is None else device == PRETEND
        moved = tensor.to(dtype or tensor.dtype, copy=options.get("copy", False) or there != is_there(tensor))
        return put_there(moved) if there else moved
