"""Tensors that say they are on `cuda:0`, and keep CUDA's rules for mixing devices. Their memory is the host's."""

import weakref

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode, redispatch_function
from torch.utils._pytree import tree_leaves

from tests.emulator.memory import bytes_at, mark_uninitialised

CUDA = torch.device("cuda", 0)
DEVICE_PROPERTIES = {"device": CUDA, "is_cuda": True, "is_cpu": False}
ALLOCATORS = {"empty", "new_empty", "empty_like", "empty_strided"}
SYNCHRONISING = {"item", "tolist", "__bool__", "__int__", "__float__", "__index__"}
TAKE_ONLY_A_SHAPE = {"expand_as", "view_as", "reshape_as"}


class Device(TorchFunctionMode):
    """In this mode, a torch function that names `cuda` gives a host tensor that is noted as being there."""

    def __init__(self):
        super().__init__()
        self.allocations = weakref.WeakValueDictionary()  # live storages, by their addresses
        self.capturing = None  # the graph that takes launches and allocations

    def sizes(self):
        return {address: storage.nbytes() for address, storage in self.allocations.items()}

    def holds(self, tensor):
        with torch._C.DisableTorchFunction():
            return tensor.layout == torch.strided and hasattr(tensor.untyped_storage(), "on_device")

    def require_no_capture(self, what):
        if self.capturing:
            raise RuntimeError(f"{what} is not permitted while a CUDA graph is being captured.")

    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs = dict(kwargs or {})
        name = getattr(function, "__name__", "")
        if name == "__get__" and function.__self__.__name__ in DEVICE_PROPERTIES and self.holds(args[0]):
            return DEVICE_PROPERTIES[function.__self__.__name__]
        if getattr(function, "namespace", "") == "latentserve":  # a custom op's Python body runs in this mode too
            with self:
                return redispatch_function(function, types, args, kwargs)
        if name in ("to", "cpu", "cuda"):
            return self._move(name, *args, **kwargs)

        tensors = [value for value in tree_leaves((args, kwargs)) if isinstance(value, Tensor)]
        on_device = any(map(self.holds, tensors))
        if on_device:
            self._check_operands(name, args, tensors)
        if kwargs.get("device") is not None:
            on_device = torch.device(kwargs["device"]).type == "cuda"
            if on_device:
                kwargs["device"] = "cpu"
        result = function(*args, **kwargs)
        if not on_device or name in TAKE_ONLY_A_SHAPE:
            return result
        if name in ("as_tensor", "asarray") and not any(map(self.holds, tensors)):
            result = result.clone()  # it may share the memory of an array
        if name not in ("copy_", "__getitem__") or self.holds(args[0]):
            for tensor in tree_leaves(result):
                if isinstance(tensor, Tensor) and tensor.is_cpu:
                    self._adopt(tensor, name)
        return result

    def _check_operands(self, name, args, tensors):
        if name in ("numpy", "__array__"):
            raise TypeError("A tensor on cuda:0 cannot be converted to NumPy.")
        if name in SYNCHRONISING or (name.endswith("_") and not name.endswith("__")) or name == "__setitem__":
            self.require_no_capture(name)
        if name in ("copy_", "__set__", "_has_compatible_shallow_copy_type", *TAKE_ONLY_A_SHAPE):
            return
        if name in ("__getitem__", "__setitem__"):
            indices = [index for index in tree_leaves(args[1]) if isinstance(index, Tensor) and index.ndim]
            if not indices:  # a view, or a copy into one
                return
            if self.holds(args[0]):  # the indices may be anywhere
                tensors = [args[0], *(value for value in args[2:] if isinstance(value, Tensor))]
        if any(tensor.is_cpu and tensor.ndim and not self.holds(tensor) for tensor in tensors):
            raise RuntimeError(f"{name} expected all tensors to be on the same device, but found cuda:0 and cpu.")

    def _move(self, name, tensor, *args, **kwargs):
        if name == "to":
            copy = kwargs.pop("copy", False)
            target, dtype, _, _ = torch._C._nn._parse_to(*args, **kwargs)
            if args and isinstance(args[0], Tensor) and self.holds(args[0]):
                target = CUDA
        else:
            target, dtype, copy = torch.device(name), None, False
        was_on_device = self.holds(tensor)
        on_device = was_on_device if target is None else target.type == "cuda"
        if on_device != was_on_device:
            self.require_no_capture("A copy between the host and the device")
        result = tensor.to("cpu" if on_device else target, dtype, copy=copy or on_device != was_on_device)
        if on_device:
            self._adopt(result, name)
        return result

    def _adopt(self, tensor, made_by):
        """Note a function's result as being on the device."""
        if self.holds(tensor):
            return
        storage = tensor.untyped_storage()
        storage.on_device = True
        if made_by not in ALLOCATORS:
            self.require_no_capture(f"{made_by}, which this stand-in would not replay,")
        if storage.nbytes():
            self.allocations[storage.data_ptr()] = storage
            if made_by in ALLOCATORS:
                scramble(storage)
            if self.capturing:
                self.capturing.allocate(storage)


def scramble(storage):
    mark_uninitialised(bytes_at(storage.data_ptr(), storage.nbytes()))
