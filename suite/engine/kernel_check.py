"""Comparing a GPU's bfloat16 kernels with their plain versions in float32, on the device that will run them."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from suite.batch.groups import Branch, Group
from suite.batch.microbatch import lay_out
from suite.common.errors import RunError
from suite.device import kernels
from suite.device.compiled import compiled
from suite.device.device import Device, has_fast_kernels
from suite.device.toolchain import compiler_problem
from suite.engine import pointwise, vocabulary
from suite.models.architecture import Architecture

_TOLERANCE = 0.03  # of the relative error; rounding to bfloat16 gives a tenth of it
_FIX = (
    "It needs an Ampere or later GPU; on one, try another version of torch. "
    "`torch_dtype: float32` avoids it, but is far slower and suits only short checks."
)


@dataclass(frozen=True)
class Comparison:
    fast: Callable[..., Any]
    plain: Callable[..., Any]
    arguments: tuple[Any, ...]
    backward: bool = False

    def error(self) -> float:
        """The largest relative error of a result or a gradient. It is NaN if any is."""
        pairs = zip(self._run(self.fast, torch.bfloat16), self._run(self.plain, torch.float32), strict=True)
        return torch.stack([(got.float() - want).norm() / want.norm() for got, want in pairs]).max().item()

    def _run(self, kernel: Callable[..., Any], dtype: torch.dtype) -> list[Tensor]:
        arguments = list(self.arguments)
        places = [place for place, x in enumerate(arguments) if isinstance(x, Tensor) and x.dtype == torch.bfloat16]
        for place in places:
            arguments[place] = arguments[place].to(dtype, copy=True).requires_grad_(self.backward)
        out = kernel(*arguments)
        if self.backward:
            upstream = torch.randn(out.shape, generator=torch.Generator().manual_seed(0)).to(out)
            return [out, *torch.autograd.grad(out, [arguments[place] for place in places], upstream)]
        if out is None:  # it works in place
            return arguments[:1]
        return list(out) if isinstance(out, tuple) else [out]


def check_kernels(device: Device, dtype: torch.dtype, model: Architecture) -> None:
    """At start-up: the kernels of torch that this model will use."""
    if has_fast_kernels(torch.empty(0, dtype=dtype, device=device.handle)):
        _check(_torch_kernels(device, model.head_dim, experts=model.experts > 0))


def check_all_kernels(device: Device) -> dict[str, float]:
    """The relative error of each kernel, the compiled ones too where there is a compiler. Empty on a CPU."""
    if not has_fast_kernels(torch.empty(0, dtype=torch.bfloat16, device=device.handle)):
        return {}
    errors = _check(_torch_kernels(device, head_dim=128, experts=True))
    if not compiler_problem():
        errors |= _check(compiled_kernels(device))
    return errors


def _check(comparisons: Iterator[Comparison]) -> dict[str, float]:
    errors: dict[str, float] = {}
    for comparison in comparisons:
        fast = comparison.fast
        name = f"compiled {fast.plain.__name__.lstrip('_')}" if isinstance(fast, compiled) else fast.__name__
        try:
            error = comparison.error()
        except RuntimeError as failure:
            raise RunError(f"{name} does not run on this GPU: {failure}. {_FIX}") from failure
        if isinstance(fast, compiled) and fast.failed:
            raise RunError(f"{name} could not be built, so runs will be slower. The worker's log has the reason.")
        if not error < _TOLERANCE:
            raise RunError(f"{name} differs from its plain version by {error:.1%} on this GPU. {_FIX}")
        errors[name] = max(error, errors.get(name, 0))
    return errors


def _random_tensors(device: Device) -> Callable[..., Tensor]:
    generator = torch.Generator().manual_seed(1)
    return lambda *shape: torch.randn(shape, generator=generator).to(device.handle, torch.bfloat16)


def _torch_kernels(device: Device, head_dim: int, experts: bool) -> Iterator[Comparison]:
    random = _random_tensors(device)
    branches = [Branch(np.zeros(size, np.int32), np.ones(size, bool)) for size in (6, 2, 19)]
    segments = kernels.Segments.of(lay_out([Group(np.zeros(9, np.int32), branches)]), device)
    q = random(sum(segments.query_lengths), 4, head_dim)
    k, v = random(2, sum(segments.key_lengths), 2, head_dim)
    for window in (None, 5):
        yield Comparison(kernels.flash_attention, kernels.plain_attention, (q, k, v, segments, window), backward=True)
    yield Comparison(kernels.widening_product, kernels.plain_product, (random(3, 2, 2, 16), random(3, 2, 16, 5)))
    if experts:
        arguments = random(21, 32), random(4, 48, 32), [5, 0, 13, 3]
        yield Comparison(kernels.grouped_linear, kernels.plain_linear, arguments, backward=True)


def compiled_kernels(
    device: Device, tokens: int = 37, eps: float = 1e-6, direction: int = 1, temperature: float = 0.7
) -> Iterator[Comparison]:
    """Every compiled function, on random inputs."""
    random = _random_tensors(device)
    x, gradient = random(2, tokens, 1, 64)
    weight, gate_and_up, logits = random(64), random(tokens, 1, 128), random(tokens, 192) * 4
    labels = device.put(np.arange(tokens) * 7 % 101 - 1)  # -1 stands for another rank's token
    normalizers = (logits.float() / temperature).logsumexp(-1) * temperature
    calls: dict[compiled[..., Any], tuple[Any, ...]] = {
        pointwise._normalize: (x, weight, eps),
        pointwise._normalize_backward: (gradient, x, weight, random(tokens, 1, 1).float().abs()),
        pointwise._gate_backward: (gradient, gate_and_up),
        kernels.swiglu: (gate_and_up,),
        kernels.rotated: (random(tokens, 4, 16), random(tokens, 1, 16), random(tokens, 1, 16), direction),
        vocabulary._softmax_sums: (logits, labels, temperature),
        vocabulary._into_gradient: (logits, labels, normalizers, random(tokens).float(), temperature),
    }
    for function, arguments in calls.items():
        yield Comparison(function, function.plain, arguments)
