"""Comparing a GPU's bfloat16 kernels with their plain versions in float32, on the device that will run them."""

import json
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from suite.batch.groups import Branch, Group
from suite.batch.microbatch import lay_out
from suite.common.errors import RunError
from suite.device import (
    decoding,
    delta_rule,
    expert_gates,
    expert_rows,
    flash_versions,
    kernels,
    norm_and_gate,
    rotation,
)
from suite.device.compiled import compiled
from suite.device.device import Device, has_fast_kernels
from suite.device.toolchain import compiler_problem
from suite.engine import divergence, pointwise, vocabulary
from suite.models.architecture import Architecture
from suite.models.traced import TracedArchitecture

_TOLERANCE = 0.03  # of the relative error; rounding to bfloat16 gives a tenth of it
_FIX = (
    "It needs an Ampere or later GPU; on one, try another version of torch. "
    "`torch_dtype: float32` avoids it, but is far slower and suits only short checks."
)
_FLA_FIX = "Try another version of fla-core or Triton. Without fla-core, DeltaNet layers are right but far slower."


@dataclass(frozen=True)
class Comparison:
    fast: Callable[..., Any]
    plain: Callable[..., Any]
    arguments: tuple[Any, ...]
    backward: bool = False
    fix: str = _FIX

    def error(self) -> float:
        """The largest relative error of a result or a gradient. It is NaN if any is."""
        pairs = zip(self._run(self.fast, torch.bfloat16), self._run(self.plain, torch.float32), strict=True)
        return torch.stack([(got.float() - want).norm() / want.float().norm() for got, want in pairs]).max().item()

    def _run(self, kernel: Callable[..., Any], dtype: torch.dtype) -> list[Tensor]:
        def prepared(x: Any) -> Any:
            if not isinstance(x, Tensor) or not x.is_floating_point():
                return x
            return x.to(dtype if x.dtype == torch.bfloat16 else x.dtype, copy=True).requires_grad_(self.backward)

        arguments = [prepared(x) for x in self.arguments]
        versions = [(x, x._version) for x in arguments if isinstance(x, Tensor)]
        out = kernel(*arguments)
        changed = [x for x, version in versions if x._version != version]
        if out is None:
            return changed
        outs = list(out) if isinstance(out, tuple) else [out]
        if not self.backward:
            return [*outs, *changed]
        generator = torch.Generator().manual_seed(0)
        upstream = [torch.randn(out.shape, generator=generator).to(out) for out in outs]
        inputs = [x for x in arguments if isinstance(x, Tensor) and x.requires_grad]
        return [*outs, *torch.autograd.grad(outs, inputs, upstream)]


def check_kernels(device: Device, dtype: torch.dtype, model: Architecture) -> None:
    """At start-up: the kernels of torch and of fla-core that this model will use."""
    if not has_fast_kernels(torch.empty(0, dtype=dtype, device=device.handle)):
        return
    head_dim = min(kernels.round_up(model.head_dim, 8), kernels.WIDEST_FLASH_HEAD)
    hosted = isinstance(model, TracedArchitecture)
    _check_attention(device, head_dim, sinks=hosted)
    _check(_products(device, experts=model.experts > 0))
    if isinstance(model, TracedArchitecture):
        fields = json.loads(model.config)
        text = fields.get("text_config") or fields
        if "linear_key_head_dim" in text and delta_rule.fla_kernel():
            _check(_fla_kernels(device, text["linear_key_head_dim"], text["linear_value_head_dim"]))


def check_all_kernels(device: Device) -> dict[str, float]:
    """The relative error of each kernel, the compiled ones too where there is a compiler. Empty on a CPU."""
    if not has_fast_kernels(torch.empty(0, dtype=torch.bfloat16, device=device.handle)):
        return {}
    errors = _check_attention(device, head_dim=128, sinks=True) | _check(_products(device, experts=True))
    if not compiler_problem():
        errors |= _check(compiled_kernels(device))
    return errors


def _check_attention(device: Device, head_dim: int, sinks: bool) -> dict[str, float]:
    """A newer FlashAttention that fails is dropped. The run stops only if torch's own fails."""

    def check() -> dict[str, float]:
        return _check(_attention(device, head_dim, sinks))

    flash_versions.choose(check)
    return check()


def _check(comparisons: Iterator[Comparison]) -> dict[str, float]:
    errors: dict[str, float] = {}
    for comparison in comparisons:
        fast = comparison.fast
        name = f"compiled {fast.plain.__name__.lstrip('_')}" if isinstance(fast, compiled) else fast.__name__
        try:
            error = comparison.error()
        except RuntimeError as failure:
            raise RunError(f"{name} does not run on this GPU: {failure}. {comparison.fix}") from failure
        if isinstance(fast, compiled) and fast.failed:
            raise RunError(f"{name} could not be built, so runs will be slower. The worker's log has the reason.")
        if not error < _TOLERANCE:
            raise RunError(f"{name} differs from its plain version by {error:.1%} on this GPU. {comparison.fix}")
        errors[name] = max(error, errors.get(name, 0))
    return errors


def _random_tensors(device: Device) -> Callable[..., Tensor]:
    generator = torch.Generator().manual_seed(1)
    return lambda *shape: torch.randn(shape, generator=generator).to(device.handle, torch.bfloat16)


def _attention(device: Device, head_dim: int, sinks: bool) -> Iterator[Comparison]:
    random = _random_tensors(device)
    branches = [Branch(np.zeros(size, np.int32), np.ones(size, bool)) for size in (6, 2, 19)]
    segments = kernels.Segments.of(lay_out([Group(np.zeros(9, np.int32), branches)]), device)
    q = random(sum(segments.query_lengths), 4, head_dim)
    k, v = random(2, sum(segments.key_lengths), 2, head_dim)
    for window in (None, 5):
        yield Comparison(kernels.flash_attention, kernels.plain_attention, (q, k, v, segments, window), backward=True)
        if sinks:
            with_sinks = q, k, v, segments, window, 0.5 * head_dim**-0.5, random(4)
            yield Comparison(kernels.flash_attention, kernels.plain_attention, with_sinks, backward=True)


def _products(device: Device, experts: bool) -> Iterator[Comparison]:
    random = _random_tensors(device)
    yield Comparison(kernels.widening_product, kernels.plain_product, (random(3, 2, 2, 16), random(3, 2, 16, 5)))
    if experts:
        arguments = random(21, 32), random(4, 48, 32), device.put(np.repeat(np.arange(4), [5, 0, 13, 3]))
        yield Comparison(grouped_linear, grouped_linear, arguments, backward=True)


def grouped_linear(x: Tensor, weights: Tensor, experts: Tensor) -> Tensor:
    """In float32 it is one plain product for each expert."""
    return expert_rows.ExpertRows(experts, len(weights)).linear(x, weights)


def _fla_kernels(device: Device, key_dim: int, value_dim: int) -> Iterator[Comparison]:
    random = _random_tensors(device)
    runs = delta_rule.Runs.of([70, 1, 19], device)
    q, k = random(2, 90, 2, key_dim)
    decay, beta = -0.1 * random(90, 4).float().abs(), random(90, 4).sigmoid()
    arguments = q, k, random(90, 4, value_dim), decay, beta, random(3, 4, key_dim, value_dim).float(), runs
    yield Comparison(delta_rule.fla_scan, delta_rule.plain_scan, arguments, backward=True, fix=_FLA_FIX)


def compiled_kernels(
    device: Device, tokens: int = 37, eps: float = 1e-6, direction: int = 1, temperature: float = 0.7
) -> Iterator[Comparison]:
    """Every compiled function, on random inputs."""
    random = _random_tensors(device)
    x, gradient = random(2, tokens, 1, 64)
    weight, gate_and_up, logits = random(64), random(tokens, 1, 128), random(tokens, 192) * 4
    labels = device.put(np.arange(tokens) * 7 % 101 - 1)  # -1 stands for another rank's token
    normalizers = (logits.float() / temperature).logsumexp(-1) * temperature
    rows, row_weights, limit = random(tokens, 128), random(tokens, 1), 1.5 + direction / 2
    heads, tables = random(tokens, 4, 16), tuple(random(2, tokens, 1, 16))
    sizes = device.put(np.arange(tokens, dtype=np.int32) % 3)
    teacher = random(tokens, 192) * 4
    models = logits, teacher, teacher.topk(50).values[:, -1].float(), (temperature, 2 * temperature)
    distilled = *models, divergence._log_sums.plain(*models), temperature / 2
    per_token = random(tokens).float()
    places, reads = device.put(np.arange(tokens) * 3), device.put(np.arange(3 * tokens) - 1)
    units, states = random(2, tokens, 4, 2, 16).float(), random(tokens, 4, 16, 16).float()
    calls: dict[compiled[..., Any], tuple[Any, ...]] = {
        norm_and_gate.normalize: (x, weight, eps),
        norm_and_gate.normalize_backward: (gradient, x, weight, random(tokens, 1, 1).float().abs()),
        pointwise._gate_backward: (gradient, gate_and_up),
        norm_and_gate._gated: (x, gradient, False),
        norm_and_gate._gated_backward: (gradient, x, random(tokens, 1, 64), False),
        kernels.swiglu: (gate_and_up,),
        kernels.rotated: (heads, *tables, direction),
        pointwise._normalize_and_rotate: (heads, random(16), eps, *tables),
        decoding.add_and_normalize: (x[:, 0], gradient[:, 0], weight, eps),
        decoding.normalize_and_rotate_heads: (heads, random(16), random(16), 3, eps, *tables),
        decoding.store_tokens: (*random(2, tokens, 2, 16), *random(2, tokens, 2, 4, 16), places // 4, places % 4),
        decoding.merge_pages: (heads, random(6 * tokens, 2, 16), random(12 * tokens).float(), reads),
        decoding.convolve_token: (x[:, 0], random(tokens, 3, 64), random(4, 64), weight),
        delta_rule._stacked_units: (heads, random(tokens, 4, 16), 8),
        delta_rule._write_token: (heads, -random(tokens, 4).float().abs(), random(tokens, 4), *units, states),
        rotation._turned: (random(tokens, 4, 24), *random(4, tokens, 1, 8), direction),
        expert_gates._weighted_swiglu: (rows, row_weights),
        expert_gates._weighted_swiglu_backward: (gradient[:, 0], rows, row_weights),
        expert_gates.weighted_swiglu_again: (gradient[:, 0], rows, row_weights),
        expert_rows._add_where_used: (heads, sizes, random(tokens, 4, 16).float()),
        expert_gates._clamped_swiglu: (rows, row_weights, limit, 1 / temperature),
        expert_gates._clamped_swiglu_backward: (gradient[:, 0], rows, row_weights, limit, 1 / temperature),
        vocabulary._softmax_sums: (logits, labels, temperature),
        vocabulary._gradient_at_labels: (logits, labels, normalizers, per_token, temperature),
        vocabulary._into_gradient: (logits, normalizers, per_token, temperature),
        divergence._log_sums: models,
        divergence._divergence_sums: distilled,
        divergence._into_divergence_gradient: (*distilled, per_token, random(tokens).float(), False),
    }
    for function, arguments in calls.items():
        yield Comparison(function, function.plain, arguments)
