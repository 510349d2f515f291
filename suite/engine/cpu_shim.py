"""Redirections that let unmodified megatron-core 0.16 and 0.19 run on CPU over gloo.

They change process-wide attributes of torch, so `install` is never called on a GPU. Only device plumbing is
redirected: no model, schedule or optimizer code is replaced.
"""

import functools
import importlib.util
import logging
import sys
import types
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist

from suite.device import device


@functools.cache
def install() -> None:
    """Call before Megatron is imported."""
    _stub_triton_kernels()
    _redirect_device()
    _redirect_streams()
    _redirect_type_names()
    _import_megatron()
    _redirect_random_state()
    _adapt_collectives()
    _share_groups_of_one()


def _patch(owner: Any, **attributes: Any) -> None:
    for name, value in attributes.items():
        setattr(owner, name, value)


def _stub_triton_kernels() -> None:
    """0.19 imports one file of Triton kernels unconditionally, and CPU builds of torch have no Triton."""
    if importlib.util.find_spec("triton") is None:
        stub = types.ModuleType("megatron.core.transformer.moe.ops.paged_stash")
        _patch(stub, GLOBAL_BLOCK_SIZE=None, paged_stash_copy_kernel=None, paged_stash_pop_kernel=None)
        sys.modules[stub.__name__] = stub


def _redirect_device() -> None:
    """Megatron allocates with `device=torch.cuda.current_device()`, `device="cuda"` and `.cuda()`."""

    def on_cpu(factory: Callable[..., torch.Tensor]) -> Callable[..., torch.Tensor]:
        @functools.wraps(factory)
        def wrapper(*args: Any, **kwargs: Any) -> torch.Tensor:
            if str(kwargs.get("device")).startswith("cuda"):
                kwargs["device"] = device.simulation.handle
            kwargs.pop("pin_memory", None)
            return factory(*args, **kwargs)

        return wrapper

    # `with torch.device(...)` knows constructors by identity, from a list cached at its first use. Unless it
    # is used before they are wrapped, from_pretrained silently leaves RoPE buffers uninitialised.
    with torch.device("meta"):
        torch.empty(0)
    _patch(torch, **{name: on_cpu(getattr(torch, name)) for name in ("tensor", "zeros", "ones")})
    with torch.device("meta"):
        if not torch.zeros(0).is_meta:
            raise RuntimeError("the CPU redirections break torch.device() contexts on this torch version")
    _patch(torch.cuda, current_device=lambda: device.simulation.handle)
    _patch(torch.Tensor, cuda=lambda self, *args, **kwargs: self)


class _Stream:
    def __init__(self, *args: Any, **kwargs: Any) -> None: ...

    def wait_stream(self, other: "_Stream") -> None: ...

    def synchronize(self) -> None: ...

    def record_event(self) -> "_Stream":
        return self


def _redirect_streams() -> None:
    """Megatron makes side streams; pipeline sends and saves synchronise."""
    current = _Stream()
    _patch(torch.cuda, Stream=_Stream, stream=torch.cpu.stream, current_stream=lambda device=None: current)
    _patch(torch.cuda, synchronize=lambda device=None: None)


class _TypeName(str):
    """ "torch.FloatTensor" that also equals "torch.cuda.FloatTensor"."""

    __hash__ = str.__hash__

    def __eq__(self, other: object) -> bool:
        return isinstance(other, str) and str(self) == other.replace("torch.cuda.", "torch.")

    def __ne__(self, other: object) -> bool:
        return not self == other


def _redirect_type_names() -> None:
    """The optimizer compares `tensor.type()` with CUDA's names."""
    original = torch.Tensor.type

    def tensor_type(self: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
        result = original(self, *args, **kwargs)
        return _TypeName(result) if isinstance(result, str) else result

    _patch(torch.Tensor, type=tensor_type)


def _import_megatron() -> None:
    """Its `torch.compile` decorators would import the compiler, which takes a second and is not used on a CPU."""
    original = torch.compile
    _patch(torch, compile=lambda function=None, **_: function or (lambda function: function))
    try:
        importlib.import_module("megatron.core")
    finally:
        _patch(torch, compile=original)


def _redirect_random_state() -> None:
    """Let the RNG tracker swap the CPU generator, so that dropout replays under recomputation."""
    from megatron.core.tensor_parallel import random

    _patch(torch.cuda, manual_seed=torch.default_generator.manual_seed)
    _patch(torch.cuda, get_rng_state=lambda device=None: torch.get_rng_state())
    _patch(random, _get_cuda_rng_state=lambda *args, **kwargs: torch.get_rng_state())
    _patch(random, _set_cuda_rng_state=lambda state, *args, **kwargs: torch.set_rng_state(state))
    logging.getLogger(random.__name__).addFilter(lambda record: "CPU RNG state changed" not in record.getMessage())


def _share_groups_of_one() -> None:
    """Megatron forms some twenty groups, and each of gloo's has a thread that wakes a hundred times a second."""
    from megatron.core import parallel_state

    original, formed = parallel_state.create_group, {}

    def create_group(ranks: Any = None, *args: Any, backend: str | None = None, **kwargs: Any) -> Any:
        if ranks is None or len(ranks) > 1:
            return original(ranks, *args, backend=backend, **kwargs)
        if (key := (dist.group.WORLD, ranks[0], backend)) not in formed:
            formed[key] = original(ranks, *args, backend=backend, **kwargs)
        return formed[key]

    _patch(parallel_state, create_group=create_group)


def _adapt_collectives() -> None:
    from megatron.core.distributed import param_and_grad_buffer as buffers

    def unless_alone(collective: Callable[..., Any]) -> Callable[..., Any]:
        """In a group of one, NCCL skips these in-place calls, while gloo copies the whole model twice."""

        def wrapper(*args: Any, group: dist.ProcessGroup, async_op: bool = False, **kwargs: Any) -> Any:
            if group.size() == 1 and not async_op:
                return None
            return collective(*args, group=group, async_op=async_op, **kwargs)

        return wrapper

    for name in ("dist_all_gather_func", "dist_reduce_scatter_func"):
        setattr(buffers, name, unless_alone(getattr(buffers, name)))
