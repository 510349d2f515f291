"""The one place that tells a GPU from a CPU."""

import contextlib
import ctypes
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import torch

from suite.batch.groups import Array
from suite.common.notices import notify
from suite.device.toolchain import compiler_problem


class Simulation:
    """The one seam by which tests and tools make a process without a GPU act as if it had one. Runs never set it."""

    handle: torch.device = torch.device("cpu")  # where a run without GPUs computes
    gpu_branches: bool = False  # take a GPU's kernels and defaults, but make no CUDA call
    compiler: Callable[[Callable[..., Any]], Callable[..., Any]] | None = None  # in place of Inductor


simulation = Simulation()


def visible_gpus() -> int:
    return torch.cuda.device_count() if torch.cuda.is_available() else 0


def versions(gpu: bool) -> dict[str, str]:
    nccl = {"nccl": ".".join(map(str, torch.cuda.nccl.version()))} if gpu else {}
    return {"torch": str(torch.__version__)} | nccl


@dataclass
class _PeakMemory:
    earlier: int = 0  # the peak before `unmapped` last changed
    unmapped: int = 0


@dataclass(frozen=True)
class Device:
    handle: torch.device
    gpu: bool  # whether to call CUDA and NCCL
    _peak: _PeakMemory = field(default_factory=_PeakMemory, compare=False, repr=False)

    @classmethod
    def select(cls, gpu_index: int | None) -> "Device":
        """Call once per process, before any other CUDA call. None selects the CPU."""
        if gpu_index is None and not simulation.gpu_branches:
            torch.compiler.set_stance("force_eager")  # Megatron decorates some functions with torch.compile
        elif problem := compiler_problem():
            torch.compiler.set_stance("force_eager")
            notify(f"The GPU's kernels cannot be compiled, so the run will be slower. {problem}")
        if gpu_index is None:
            _keep_freed_memory()
            return cls(simulation.handle, gpu=False)
        torch.cuda.set_device(gpu_index)
        return cls(torch.device("cuda", gpu_index), gpu=True)

    def make_current(self) -> None:
        """In a further thread, whose first CUDA call would otherwise make a context on the first GPU."""
        if self.gpu:
            torch.cuda.set_device(self.handle)

    @property
    def gpu_branches(self) -> bool:
        """Whether to make a GPU's choices, where they need no CUDA call."""
        return self.gpu or simulation.gpu_branches

    @property
    def backend(self) -> str:
        return "nccl" if self.gpu else "gloo"

    @property
    def head_chunk(self) -> int:
        """Tokens whose logits exist at once. A GPU needs more to keep its matrix products efficient."""
        return 2048 if self.gpu_branches else 512

    def dtype(self, name: str | None) -> torch.dtype:
        return getattr(torch, name or ("bfloat16" if self.gpu_branches else "float32"))

    def put(self, array: Array) -> torch.Tensor:
        return torch.from_numpy(array).to(self.handle, non_blocking=True)

    def host_buffer(self, size: int, dtype: torch.dtype = torch.uint8) -> torch.Tensor:
        return torch.empty(size, dtype=dtype, device="cpu", pin_memory=self.gpu)

    @property
    def _module(self) -> Any:
        return torch.cuda if self.gpu else torch.cpu

    def new_stream(self) -> Any:
        return self._module.Stream()

    @contextlib.contextmanager
    def on_stream(self, stream: Any) -> Iterator[None]:
        """Run the block on `stream`: after all work queued before it, and before all work queued later."""
        stream.wait_stream(self._module.current_stream())
        with self._module.stream(stream):
            yield
        self._module.current_stream().wait_stream(stream)

    def wait_for(self, stream: Any) -> None:
        """Block the host until the stream's work is done."""
        event = self._module.Event()
        event.record(stream)
        event.synchronize()

    def synchronize(self) -> None:
        self._module.synchronize()

    def free_memory(self) -> int:
        """Bytes that tensors could still take. A CPU counts as a device of constant size, so that runs repeat."""
        if not self.gpu:
            return 8 << 30
        return torch.cuda.mem_get_info()[0] + torch.cuda.memory_reserved() - torch.cuda.memory_allocated()

    def identity(self) -> tuple[str | None, str | None]:
        """The GPU's name and UUID."""
        if not self.gpu:
            return None, None
        properties = torch.cuda.get_device_properties(self.handle)
        return properties.name, str(properties.uuid)

    def mark(self) -> Any:
        """The moment when the work queued so far will be done. It does not wait for that."""
        if not self.gpu:
            return time.perf_counter()
        event = torch.cuda.Event(enable_timing=True)
        event.record()
        return event

    def seconds_between(self, first: Any, second: Any) -> float:
        """Of two marks that the device has passed."""
        return first.elapsed_time(second) / 1000 if self.gpu else second - first

    def take_peak_memory(self) -> int:
        """The most bytes that tensors held on the GPU since the last call; 0 on a CPU."""
        if not self.gpu:
            return 0
        peak = max(self._peak.earlier, torch.cuda.max_memory_allocated() - self._peak.unmapped)
        self._peak.earlier = 0
        torch.cuda.reset_peak_memory_stats()
        return peak

    @property
    def unmapped(self) -> int:
        return self._peak.unmapped

    def set_unmapped(self, size: int) -> None:
        """From now on, torch counts `size` bytes as allocated whose memory a sleeping vLLM has given back."""
        self._peak.earlier = self.take_peak_memory()
        self._peak.unmapped = size


def on_gpu(tensor: torch.Tensor) -> bool:
    return simulation.gpu_branches or (tensor.is_cuda and torch.cuda.is_available())


def has_fast_kernels(tensor: torch.Tensor) -> bool:
    """torch's flash attention and grouped matrix product need a GPU and 16-bit inputs."""
    return tensor.dtype == torch.bfloat16 and on_gpu(tensor)


def _keep_freed_memory() -> None:
    """Make glibc reuse large blocks, as CUDA's allocator does, instead of faulting fresh pages in."""
    trim_threshold, mmap_max = -1, -4
    if mallopt := getattr(ctypes.CDLL(None), "mallopt", None):
        mallopt(mmap_max, 0)
        mallopt(trim_threshold, -1)
