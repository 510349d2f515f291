"""Make CPU tests fail where CUDA would, while still computing real values.

Inside ``with StrictDevice() as gpu:`` tensors can be put on "cuda". They stay ordinary CPU
tensors, but their storage is tagged, they report ``cuda:0``, and CUDA's placement rules are
checked on every op. Call ``cpu_shim.install()`` first. docs/development.md lists what it cannot catch.
"""

import collections
import contextlib
import weakref
from types import SimpleNamespace
from unittest import mock

import torch
import torch.distributed as dist
from torch.overrides import TorchFunctionMode, _get_current_function_mode_stack, redispatch_function
from torch.utils import _device
from torch.utils._python_dispatch import TorchDispatchMode

from suite.device import device

DEVICE, HOST = torch.device("cuda", 0), torch.device("cpu")
EITHER = "either"  # autograd's own zeros: C++ does not say which side they belong to
PROPERTIES = SimpleNamespace(major=8, minor=0, memory_clock_rate=1_593_000, memory_bus_width=5120)
Tensor = torch.Tensor

INDEXING = {"index", "index_put", "index_put_", "_index_put_impl_"}
TAKES_HOST_SCALAR = INDEXING | {"fill_", "masked_fill", "masked_fill_", "index_fill", "index_fill_"}
TAKES_HOST_SCALAR |= {"floor_divide", "floor_divide_", "rsub", "__and__", "__or__", "__ior__"}
SYNC_TAGS = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}
BACKWARD = {Tensor.backward, torch.autograd.backward, torch.autograd.grad}
FROM_DATA = {"tensor", "as_tensor", "asarray", "new_tensor"}


class DeviceError(RuntimeError):
    """This would fail on a GPU."""


def _tensors(values):
    for value in values:
        if isinstance(value, (list, tuple)):
            yield from _tensors(value)
        elif isinstance(value, Tensor) and not value.is_meta and value.layout == torch.strided:
            yield value


def _side(tensor):
    return getattr(tensor.untyped_storage(), "_side", HOST)


def _place(tensor):
    """The side that Python code is told."""
    return HOST if _side(tensor) is HOST else DEVICE


def _parse(where):
    """DEVICE, HOST, or None for no device and for other kinds such as meta."""
    if isinstance(where, int):
        return DEVICE
    return {"cuda": DEVICE, "cpu": HOST}.get(str(where).partition(":")[0])


def _check_resident(name, tensor):
    if tensor.numel() and not tensor.untyped_storage().nbytes():
        raise DeviceError(f"{name}: the storage of a {list(tensor.shape)} tensor was paged out")


class StrictDevice(contextlib.ExitStack):
    """``live`` and ``peak`` are device bytes; ``syncs`` counts host-device waits by cause.

    Every process group counts as NCCL, except those from ``new_group(backend="gloo")``.
    """

    def __enter__(self):
        self.live = self.peak = 0
        self.syncs = collections.Counter()
        self._sizes, self._host_groups = {}, set()
        self._target = None  # where the torch call in progress puts new tensors
        resize, new_group = torch.UntypedStorage.resize_, dist.new_group
        group_tensors = torch._C._group_tensors_by_device_and_dtype
        calls, push_hooks = _Calls(self), torch._C._autograd._push_saved_tensors_default_hooks

        def tracked_resize(storage, size):
            was_empty = not storage.nbytes()
            resize(storage, size)
            if storage._cdata in self._sizes:
                if was_empty and size:
                    storage.fill_(255)  # NaN until the contents are copied back
                self._account(storage._cdata, size)
            return storage

        def tracked_group(ranks=None, timeout=None, backend=None, *args, **kwargs):
            group = new_group(ranks, timeout, backend and "gloo", *args, **kwargs)
            if "gloo" in str(backend) and isinstance(group, dist.ProcessGroup):
                self._host_groups.add(group.group_name)
            return group

        def object_device(group=None):
            return HOST if (group or dist.group.WORLD).group_name in self._host_groups else DEVICE

        def tracked_hooks(pack, unpack):  # pack runs inside a torch call, where `calls` is off
            def tracked_pack(tensor):
                active = calls in _get_current_function_mode_stack()
                with contextlib.nullcontext() if active else calls:
                    return pack(tensor)

            push_hooks(tracked_pack, unpack)

        def by_device(lists, with_indices=False):  # C++ sees only CPU tensors; the fused optimizer asks it
            grouped = group_tensors(lists, with_indices)
            return {(_place(found[0][0][0]), dtype): found for (_, dtype), found in grouped.items()}

        def synchronize(*args, **kwargs):
            self.syncs["synchronize"] += 1

        for patch in [
            (device.simulation, "handle", DEVICE),  # where the suite, and the shim, put what belongs on the device
            (Tensor, "cuda", lambda x, device=None, **kwargs: x.to(DEVICE, **kwargs)),
            (Tensor, "record_stream", lambda x, stream: None),
            (Tensor, "type", torch._C.TensorBase.type),
            (torch.cuda, "synchronize", synchronize),
            (torch.cuda.Stream, "synchronize", synchronize),
            (torch.cpu, "synchronize", synchronize),
            (torch.cpu.Event, "synchronize", synchronize),
            (torch.cuda, "get_device_properties", lambda device=None: PROPERTIES),
            (torch.UntypedStorage, "resize_", tracked_resize),
            (torch._C._autograd, "_push_saved_tensors_default_hooks", tracked_hooks),
            (torch._C, "_group_tensors_by_device_and_dtype", by_device),
            (dist, "new_group", tracked_group),
            (dist.distributed_c10d, "_get_object_coll_device", object_device),
        ]:
            self.enter_context(mock.patch.object(*patch))
        self.enter_context(torch.compiler.set_stance("force_eager"))
        self.enter_context(calls)
        self.enter_context(_Ops(self))
        return self

    def reset(self):
        """Start a new measurement of ``peak`` and ``syncs``."""
        self.peak = self.live
        self.syncs.clear()

    def _account(self, key, size):
        self.live += size - self._sizes.get(key, 0)
        self.peak = max(self.peak, self.live)
        self._sizes[key] = size

    def _release(self, key):
        self.live -= self._sizes.pop(key)

    def _tag(self, tensor, side):
        storage = tensor.untyped_storage()
        storage._side = side
        if side is DEVICE:
            if storage._cdata not in self._sizes:
                weakref.finalize(storage, self._release, storage._cdata)
            self._account(storage._cdata, storage.nbytes())

    def _call(self, target, func, *args, **kwargs):
        previous, self._target = self._target, target
        try:
            return func(*args, **kwargs)
        finally:
            self._target = previous


class _Move(torch.autograd.Function):
    """A copy to the other side, whose gradient is copied back."""

    @staticmethod
    def forward(ctx, tensor, gpu, side, non_blocking):
        ctx.back = gpu, HOST if side is DEVICE else DEVICE, False
        with torch._C.DisableTorchFunction():
            return gpu._call(side, torch.empty_like, tensor, device=HOST).copy_(tensor, non_blocking)

    @staticmethod
    def backward(ctx, grad):
        return _Move.apply(grad, *ctx.back), None, None, None


class _Calls(TorchFunctionMode):
    """The Python side: reports the device, and turns "cuda" into a tag."""

    def __init__(self, gpu):
        self.gpu = gpu

    def __torch_function__(self, func, types, args=(), kwargs=None):
        gpu, kwargs, name = self.gpu, kwargs or {}, getattr(func, "__name__", "")
        if func in BACKWARD:  # stay active for hooks, custom backwards and recomputation
            with self:
                return redispatch_function(func, types, args, kwargs)
        if name == "__get__":
            field = getattr(func.__self__, "__name__", "")
            if field in ("device", "is_cuda", "is_cpu") and DEVICE in map(_place, _tensors(args)):
                return DEVICE if field == "device" else field == "is_cuda"
            return func(*args)

        tensors = list(_tensors([*args, *kwargs.values()]))
        sides = [_place(x) for x in tensors]
        side = DEVICE if DEVICE in sides else HOST
        if name in ("to", "cpu", "type_as") and tensors and tensors[0] is args[0]:
            func = Tensor.to if name == "type_as" else func
            return self._to(name, sides[0], func, *args, **kwargs)
        if name == "__set__" and func.__self__ is Tensor.grad and len(set(sides)) > 1:
            raise DeviceError("a gradient must be on the same device as its tensor")
        if side is DEVICE:
            if name in ("numpy", "__array__", "pin_memory") and not kwargs.get("force"):
                raise DeviceError(f"{name}() on a device tensor; use .cpu() first")
            if name in ("tolist", "numpy", "__repr__"):
                _check_resident(name, args[0])
                gpu.syncs[name] += 1
            if name == "type" and len(args) == 1 and not kwargs:
                return func(*args).replace("torch.", "torch.cuda.")
            if name == "histc" and not args[0].is_floating_point():  # no integer kernel on CPU
                with self:
                    return func(args[0].double(), *args[1:], **kwargs).to(args[0].dtype)
        if name == "pin_memory":
            return args[0].clone()
        if kwargs.get("pin_memory"):
            kwargs = kwargs | {"pin_memory": False}

        where = kwargs.get("device")
        if where is None and func in _device._device_constructors():
            where = _device.CURRENT_DEVICE  # set by `with torch.device(...)`
        if asked := _parse(where):
            kwargs = kwargs | {"device": HOST}
        if name in FROM_DATA:  # built where the data is, then moved
            data = kwargs.get("data", args[-1] if args else None)
            if isinstance(data, (list, tuple)):
                gpu.syncs.update("item" for x in _tensors(data) if _place(x) is DEVICE)
            source = _place(data) if isinstance(data, Tensor) else HOST
            target = asked or (sides[0] if name == "new_tensor" else source)
            result = gpu._call(source, func, *args, **kwargs)
            if target is source or result.is_meta:
                return result
            if result is data or not result.is_leaf:
                return _Move.apply(result, gpu, target, False)
            moved = _Move.apply(result.detach(), gpu, target, False)
            return moved.requires_grad_(result.requires_grad)
        result = gpu._call(asked or side, func, *args, **kwargs)
        if name == "__deepcopy__" and side is DEVICE:
            gpu._tag(result, DEVICE)
        return result

    def _to(self, name, source, func, tensor, *args, **kwargs):
        where = kwargs.get("device", args[0] if args else None)
        if name == "cpu":
            target = HOST
        elif isinstance(where, Tensor):
            target = None if where.is_meta else _place(where)
        elif target := _parse(where):
            if "device" in kwargs:
                kwargs["device"] = HOST
            else:
                args = (HOST, *args[1:])
        result = self.gpu._call(source, func, tensor, *args, **kwargs)
        if target in (None, source):
            return result
        return _Move.apply(result, self.gpu, target, kwargs.get("non_blocking", False))


class _Ops(TorchDispatchMode):
    """The kernel side, backward and collectives included: checks inputs and tags outputs."""

    def __init__(self, gpu):
        super().__init__()
        self.gpu = gpu

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        with torch._C.DisableTorchFunction():
            return self._run(func, args, kwargs or {})

    def _run(self, func, args, kwargs):
        name, inputs = func._opname, list(_tensors([*args, *kwargs.values()]))
        sides = {_side(x) for x in inputs}
        metadata_only = name.endswith("_like") or name.startswith("new_")
        may_copy = not func.is_view or name in ("to", "contiguous", "reshape")
        if may_copy and not metadata_only and name not in ("set_", "resize_"):
            for tensor in inputs:
                _check_resident(name, tensor)
            if func.namespace == "c10d":
                self._check_collective(name, args, sides)
                return func(*args, **kwargs)
            if DEVICE in sides and HOST in sides and name != "copy_":
                self._check_mixed(func, args, kwargs, inputs)
            if DEVICE in sides:
                self._count_sync(func, args, kwargs, sides)

        side = DEVICE if DEVICE in sides else HOST
        if name == "lift_fresh" or not inputs or (metadata_only and self.gpu._target):
            in_backward = torch._C._current_autograd_node() is not None
            side = self.gpu._target or (EITHER if in_backward else HOST)
        elif side is HOST and EITHER in sides:
            side = HOST if any(x.dim() and _side(x) is HOST for x in inputs) else EITHER
        result = func(*args, **kwargs)
        old = {x.untyped_storage()._cdata for x in inputs if name != "lift_fresh"}
        for tensor in _tensors([result]):
            alias = name == "set_" or tensor.untyped_storage()._cdata in old
            stays = alias and _side(tensor) is not EITHER  # tagged again, as it may have grown
            self.gpu._tag(tensor, _side(tensor) if stays else side)
        return result

    def _check_collective(self, name, args, sides):
        if HOST in sides and "barrier" not in name:
            group = next(x for x in args if isinstance(x, torch.ScriptObject))
            if dist.ProcessGroup.unbox(group).group_name not in self.gpu._host_groups:
                raise DeviceError(f"{name}: a host tensor was passed to an NCCL group")

    def _check_mixed(self, func, args, kwargs, inputs):
        name, allowed = func._opname, []
        if torch.Tag.pointwise in func.tags or name in TAKES_HOST_SCALAR or "_foreach_" in name:
            written = [args[0]] if name.endswith("_") and not name.endswith("__") else []
            written = {id(x) for x in _tensors([*written, kwargs.get("out")])}
            allowed = [x for x in inputs if x.dim() == 0 and id(x) not in written]
        if name in INDEXING:
            allowed = [x for x in [*allowed, *_tensors(args[1])] if x is not args[0]]
        for tensor in inputs:
            if _side(tensor) is HOST and not any(tensor is x for x in allowed):
                raise DeviceError(f"{name}: a {list(tensor.shape)} host tensor meets a device tensor")

    def _count_sync(self, func, args, kwargs, sides):
        name, syncs = func._opname, self.gpu.syncs
        if name == "copy_":
            if HOST in sides and not (len(args) > 2 and args[2]):
                syncs["to_host" if _side(args[0]) is HOST else "to_device"] += 1
        elif name in INDEXING:
            if any(_side(x) is HOST for x in _tensors(args[1])):
                syncs["to_device"] += 1
            elif any(x.dtype == torch.bool for x in _tensors(args[1])):
                syncs["nonzero"] += name == "index" or args[2].numel() > 1  # x[mask] = scalar is a masked_fill
        elif name in ("_local_scalar_dense", "is_nonzero"):
            syncs["item"] += 1
        elif SYNC_TAGS.intersection(func.tags) and kwargs.get("output_size") is None:
            syncs[name] += 1
