"""The meta device as a GPU: each operation and collective is counted, and none is computed.

Integer tensors keep their values in host memory, since shapes depend on them. Routing is even, and every other rank
is taken to hold what this one holds. A floating-point number that the host reads is zero.
"""

import contextlib
import functools
import types
import weakref

import numpy as np
import torch
import torch.distributed as dist
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves, tree_map_only

from suite.device import delta_rule
from suite.device.device import simulation
from tests.support.cost.ledger import COLLECTIVE_LATENCY, GPUS_PER_NODE, RATES, Ledger

META = torch.device("meta")
_INTEGERS = (torch.bool, torch.int8, torch.int16, torch.int32, torch.int64)
_NO_KERNEL = ("detach", "_unsafe_view", "lift_fresh", "set_", "resize_", "record_stream")
_GATHERS = ("index_select", "embedding", "index", "gather")
_SCATTERS = ("index_add_", "index_copy_", "index_put_", "scatter_", "scatter_add_")
# The start of a ProcessGroup method's name, and the collective's.
_COLLECTIVES = {
    "allreduce": "all-reduce", "allgather": "all-gather", "all_gather": "all-gather", "alltoall": "all-to-all",
    "all_to_all": "all-to-all", "reduce_scatter": "reduce-scatter", "reduce": "reduce", "broadcast": "broadcast",
    "send": "send", "recv": "receive",
}  # fmt: skip


def _on_device(values):
    return [x for x in tree_leaves(values) if torch.is_tensor(x) and x.is_meta]


def _bytes(values):
    """An expanded tensor is read once."""
    return sum(min(x.nbytes, x.untyped_storage().nbytes()) for x in _on_device(values))


class MetaGpu(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.ledger = Ledger()
        self.received_shape = ()  # of the hidden states that another pipeline stage sends
        self._integers = {}
        self._counting = True

    def __torch_dispatch__(self, op, _, args=(), kwargs=None):
        kwargs = kwargs or {}
        name = op._schema.name.partition("::")[2]
        if name == "record_stream":
            return None
        if name in ("_to_copy", "copy_") and (out := self._transfer(op, name, args, kwargs)) is not None:
            return out
        if _on_device(args) and _needs_values(op, name, args, kwargs):
            self.ledger.charge("host waits", name)
            result = op(*tree_map_only(torch.Tensor, self.values, args), **kwargs)
            return tree_map_only(torch.Tensor, self._put, result)
        out = _shaped(op, name, args, kwargs)
        if op.is_view or not _on_device([args, out]):
            return out
        launches = name not in _NO_KERNEL and "empty" not in name
        if launches:
            self._follow_integers(op, name, args, kwargs, out)
        if self._counting:
            self._track(out)
            if launches:
                self._count(op, name, args, kwargs, out)
        return out

    def values(self, x):
        """A host tensor that stands for `x`. For integers it is a view of their values."""
        if not x.is_meta:
            return x
        if x.dtype not in _INTEGERS:
            return torch.zeros((), dtype=x.dtype).expand(x.shape)
        storage = x.untyped_storage()
        if (key := storage._cdata) not in self._integers:
            self._integers[key] = torch.zeros(storage.nbytes(), dtype=torch.uint8).untyped_storage()
            weakref.finalize(storage, self._integers.pop, key)
        return torch.empty(0, dtype=x.dtype).set_(self._integers[key], x.storage_offset(), x.shape, x.stride())

    @contextlib.contextmanager
    def uncounted(self):
        self._counting = False
        try:
            yield
        finally:
            self._counting = True

    def compiler(self, function):
        """A compiled function is one kernel, which reads its inputs and writes its results once."""

        def fused(*args, **kwargs):
            versions = [(x, x._version) for x in _on_device(args)]
            with self.uncounted():
                out = function(*args, **kwargs)
            self._track(out)
            changed = [x for x, version in versions if x._version != version]
            self.ledger.kernel("compiled", function.__name__, _bytes([args, out, changed]))
            return out

        return fused

    def collective(self, name, group, *args, **_):
        """Priced as a ring, over the slowest link that the group crosses."""
        ranks, tensors = dist.get_process_group_ranks(group), _on_device(args)
        with _disable_current_modes():
            self._fill_received(name, tensors, len(ranks))
        if len(ranks) > 1:
            size = max(_bytes(each) for each in args)
            share = {"all-reduce": 2 - 2 / len(ranks), "send": 1, "receive": 1}.get(name, 1 - 1 / len(ranks))
            one_node = len({rank // GPUS_PER_NODE for rank in ranks}) == 1
            seconds = COLLECTIVE_LATENCY + share * size / RATES["NVLink bytes" if one_node else "network bytes"]
            # An overlapped reduction of gradients starts inside the last microbatch, but happens once a step.
            section = "once" if "DATA_PARALLEL" in group.group_desc else None
            self.ledger.charge("collectives", f"{name} of {len(ranks)}", size=size, seconds=seconds, section=section)
        return types.SimpleNamespace(wait=lambda *_: True)

    def _fill_received(self, name, tensors, ranks):
        if not tensors or tensors[0].dtype not in _INTEGERS:
            return
        target = self.values(tensors[0])
        if name == "receive":
            target.copy_(torch.tensor(self.received_shape))
        elif name == "all-gather":
            target.view(ranks, -1).copy_(self.values(tensors[1]).flatten())
        elif name == "all-to-all" and target.shape == tensors[1].shape:
            target.copy_(self.values(tensors[1]))

    def _track(self, out):
        for x in _on_device(out):
            self.ledger.track(x.untyped_storage())

    def _put(self, host):
        out = torch.empty_like(host, device=META)
        if out.dtype in _INTEGERS:
            self.values(out).copy_(host)
        self._track(out)
        return out

    def _transfer(self, op, name, args, kwargs):
        """A copy between the host and the device; None for any other. Unless it is `non_blocking`, the host waits."""
        source = args[1] if name == "copy_" else args[0]
        target = args[0].device if name == "copy_" else kwargs.get("device") or source.device
        if not torch.is_tensor(source) or source.device == target:
            return None
        self.ledger.charge("copies", f"to {'device' if target == META else 'host'}", size=source.nbytes,
                           seconds=source.nbytes / RATES["host link bytes"])  # fmt: skip
        if not (kwargs.get("non_blocking") or any(each is True for each in args)):
            self.ledger.charge("host waits", "blocking copy")
        if name == "copy_":
            if args[0].dtype in _INTEGERS:  # the pager's host buffers stay untouched, and so take no memory
                self.values(args[0]).copy_(self.values(source))
            return args[0]
        host = self.values(source).to(kwargs.get("dtype") or source.dtype)
        return self._put(host) if target == META else host.clone(memory_format=torch.contiguous_format)

    def _follow_integers(self, op, name, args, kwargs, out):
        results = _on_device(out)
        if name == "topk":
            indices = self.values(results[1])
            indices.copy_(torch.arange(indices.numel()).view(indices.shape) % args[0].size(-1))
        elif results and all(x.dtype in _INTEGERS for x in _on_device([args, kwargs, out])):
            args, kwargs = tree_map_only(torch.Tensor, self.values, (args, kwargs))
            found = op(*args, **kwargs | ({"device": torch.device("cpu")} if "device" in kwargs else {}))
            for result, values in zip(results, tree_leaves(found), strict=True):
                self.values(result).copy_(values.clone())

    def _count(self, op, name, args, kwargs, out):
        size = _bytes([args, out])
        if name in ("mm", "bmm", "addmm", "addmm_"):
            a, b = _on_device(args)[-2:]
            self.ledger.kernel("products", name, size, 2 * a.numel() * b.size(-1), "product FLOP")
        elif name == "_grouped_mm":
            self.ledger.kernel("products", name, size, 2 * args[0].numel() * args[1].size(-1), "grouped product FLOP")
        elif name.startswith("_varlen_attn"):
            named = dict(zip((each.name for each in op._schema.arguments), args, strict=False)) | kwargs
            flops = 4 * named["query"].size(1) * named["query"].size(2) * self._attended(named)
            if "backward" in name:  # five products where the forward pass has two
                self.ledger.kernel("attention", "backward", size, 2.5 * flops, "attention backward FLOP")
            else:
                self.ledger.kernel("attention", "forward", size, flops, "attention forward FLOP")
        elif name == "_flash_attention_forward":  # of a decoding step, whose keys are a view of the whole cache
            keys = int(self.values(kwargs["seqused_k"]).sum())
            self.ledger.kernel("attention", "pages", 2 * (args[0].nbytes + keys * args[1][0].nbytes))
        elif size:
            self.ledger.kernel("eager", name, _traffic(op, name, args, out))

    def _attended(self, named):
        """The pairs of a query and a key that it sees."""
        queries, keys = (self.values(named[name]).diff().tolist() for name in ("cu_seq_q", "cu_seq_k"))
        seen = np.concatenate([np.arange(k - q, k) + 1 for q, k in zip(queries, keys, strict=True)])
        behind = (named.get("window_size") or [-1])[0]
        return int((seen if behind < 0 else seen.clip(max=behind + 1)).sum())


def _needs_values(op, name, args, kwargs):
    """Whether CUDA would wait for the device, to learn the result or its shape."""
    if name == "index":
        return any(index.dtype == torch.bool for index in _on_device(args[1]))
    tags = {torch.Tag.dynamic_output_shape, torch.Tag.data_dependent_output}
    return bool(tags & set(op.tags)) and kwargs.get("output_size") is None


def _shaped(op, name, args, kwargs):
    """torch's own meta kernels, but for two that ask for CUDA or lack an overload."""
    if name == "_grouped_mm":
        a, b, ends = args[:3]
        return a.new_empty((len(a), b.size(2)) if b.dim() == 3 else (len(ends), len(a), b.size(1)))
    if name == "addmm" and "out" in kwargs:
        return kwargs["out"]
    return op(*args, **kwargs)


def _traffic(op, name, args, out):
    """The bytes that an eager kernel reads and writes."""
    if name in _GATHERS:
        return 2 * _bytes(out)
    if name in _SCATTERS:
        return 3 * _bytes(args[1:])
    if name in ("copy_", "zero_", "fill_") or name.startswith("new_") or name.endswith("_like"):
        return _bytes([args[1:], out])
    written = [x for x, each in zip(args, op._schema.arguments, strict=False) if each.is_write]
    return _bytes([args, written or out])


def _fla_kernel(q, k, v, decay, beta, *, cu_seqlens, **_):
    """It holds the tensors that the plan takes fla-core to hold. A call counts as one launch, of no time."""
    from suite.hosted.cost_probe import FlaScan

    install().ledger.charge("attention", "delta rule")
    out = FlaScan.apply(*(x.squeeze(0) for x in (q, k, v, decay, beta)))
    return out[None], v.new_empty(len(cu_seqlens) - 1, v.size(2), k.size(3), v.size(3), dtype=torch.float32)


@functools.cache
def install():
    """For the rest of this process, and before Megatron is imported. Only torch is patched, and fla-core replaced."""
    from suite.engine import cpu_shim

    gpu = MetaGpu()
    simulation.handle = META
    simulation.gpu_branches = True
    simulation.compiler = gpu.compiler
    delta_rule.fla_kernel = lambda: _fla_kernel
    type_name = torch.Tensor.type  # Megatron's optimizer compares it with CUDA's names

    def cuda_type(x, *args, **kwargs):
        result = type_name(x, *args, **kwargs)
        return result.replace(".meta.", ".") if isinstance(result, str) else result

    torch.Tensor.type = cuda_type
    cpu_shim.install()
    _patch_storages(gpu.ledger)
    _patch_collectives(gpu)

    def wait(*_):
        gpu.ledger.charge("host waits", "synchronize")

    torch.cuda.synchronize = torch.cpu.synchronize = torch.cuda.Stream.synchronize = torch.cpu.Event.synchronize = wait
    torch.Tensor.is_cuda = property(lambda x: x.is_meta)
    torch.Tensor.record_stream = lambda *_: None
    torch.cuda.get_device_capability = lambda *_: (9, 0)  # torch's broadcast asks
    return gpu


def _patch_storages(ledger):
    """The pager tells storages apart by their address, which is 0 on the meta device, and resizes them."""
    address, resize = torch.UntypedStorage.data_ptr, torch.UntypedStorage.resize_

    def tracked_resize(storage, size):
        resize(storage, size)
        if storage.device == META:
            ledger.track(storage)
        return storage

    torch.UntypedStorage.data_ptr = lambda storage: storage._cdata if storage.device == META else address(storage)
    torch.UntypedStorage.resize_ = tracked_resize


def _patch_collectives(gpu):
    def method(name):
        return lambda group, *args, **kwargs: gpu.collective(name, group, *args, **kwargs)

    for attribute in dir(dist.ProcessGroup):
        if names := [name for start, name in _COLLECTIVES.items() if attribute.lstrip("_").startswith(start)]:
            setattr(dist.ProcessGroup, attribute, method(names[0]))
    new_group = dist.new_group
    dist.new_group = lambda *args, **kwargs: new_group(*args, **kwargs | {"backend": "fake"})

    def all_gather_object(gathered, own, group=None):
        gathered[:] = [own] * len(gathered)

    dist.all_gather_object = all_gather_object
    dist.batch_isend_irecv = lambda ops: [each.op(each.tensor, each.peer, each.group) for each in ops]
