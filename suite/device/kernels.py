"""The maths that the trainer and the sampler share. A GPU kernel takes the same arguments as its plain version."""

import functools
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention.varlen import AuxRequest, varlen_attn
from torch.utils.checkpoint import checkpoint

from suite.batch.microbatch import Microbatch
from suite.device.compiled import compiled
from suite.device.copies import Copies
from suite.device.device import Device, has_fast_kernels, on_gpu
from suite.models.architecture import Architecture

_QUERY_BLOCK = 512  # bounds the plain kernel's masks
WIDEST_FLASH_HEAD = 256


@dataclass(frozen=True)
class Segments:
    """Who attends to whom in a packed row: see `Microbatch`."""

    query_bounds: Tensor
    key_bounds: Tensor
    key_index: Tensor | None
    query_lengths: list[int]
    key_lengths: list[int]
    longest_query: int
    longest_key: int
    _bands: dict[tuple[int, int, torch.dtype], Tensor] = field(default_factory=dict)

    @classmethod
    def of(cls, batch: Microbatch, device: Device) -> "Segments":
        queries, keys = np.diff(batch.query_bounds).tolist(), np.diff(batch.key_bounds).tolist()
        index = None if batch.key_index is None else device.put(batch.key_index)
        bounds = device.put(batch.query_bounds), device.put(batch.key_bounds)
        return cls(*bounds, index, queries, keys, max(queries), max(keys))

    @functools.cached_property
    def key_copies(self) -> Copies:
        assert self.key_index is not None
        return Copies(self.key_index, sum(self.query_lengths))

    def mask(self, queries: Tensor, first: int, keys: range, window: int) -> Tensor:
        """For a block of queries from position `first` on. Masks are views of a few, or memory would be quadratic.

        A GPU's kernel reads a mask in aligned vectors, so there each of a view's rows starts at a multiple of 16.
        """
        alignment = 16 if on_gpu(queries) else 1
        start = round_up(self.longest_key - first + keys.start, alignment)
        diagonal = start + first - keys.start  # the column in which the band's first row sees itself
        kind = window, diagonal, queries.dtype
        if kind not in self._bands:
            rows = torch.arange(min(self.longest_query, _QUERY_BLOCK), device=queries.device)
            columns = torch.arange(round_up(diagonal + len(rows), alignment), device=queries.device)
            behind = rows[:, None] + diagonal - columns
            hidden = (behind < 0) | (behind >= window)
            self._bands[kind] = queries.new_zeros(hidden.shape).masked_fill_(hidden, -torch.inf)
        return self._bands[kind][: queries.size(2), start : start + len(keys)]


def round_up(number: int, multiple: int) -> int:
    return -(-number // multiple) * multiple


def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    segments: Segments,
    window: int | None,
    keep: bool = True,
    *,
    scale: float | None = None,
    sinks: Tensor | None = None,
    softcap: float | None = None,
) -> Tensor:
    """Causal attention over [tokens, heads, dim]. A segment's last query is aligned with its last key.

    Each segment gets a copy of the keys and values of its prefix. Unless told to `keep` them, backward copies again.
    `sinks` has a logit for each head that takes a share of the softmax, and `softcap` bounds the scores by a tanh.
    """
    kernel: Callable[..., Tensor] = functools.partial(plain_attention, softcap=softcap)
    if has_fast_kernels(q) and q.size(-1) <= WIDEST_FLASH_HEAD and not softcap:
        kernel = flash_attention
    index = segments.key_index
    if index is None:
        return kernel(q, k, v, segments, window, scale, sinks)
    keys, values = segments.key_copies.make(k), segments.key_copies.make(v)
    out = kernel(q, keys, values, segments, window, scale, sinks)
    if out.requires_grad and not keep:
        _free_until_backward(out, [(keys.data, k.detach()), (values.data, v.detach())], index)
    return out


def copy_rows(x: Tensor, index: Tensor) -> Tensor:
    """index_select for an index with repeats. On CUDA, its own backward rounds a 16-bit sum after each of them."""
    return Copies(index, len(x)).make(x)


def _free_until_backward(out: Tensor, copies: list[tuple[Tensor, Tensor]], index: Tensor) -> None:
    def refill(_: Tensor) -> None:
        while copies:  # the hook outlives this layer's backward, so it must let go of them
            copy, source = copies.pop()
            copy.untyped_storage().resize_(copy.nbytes)
            torch.index_select(source, 0, index, out=copy)

    for copy, _ in copies:
        copy.untyped_storage().resize_(0)
    out.register_hook(refill)


def flash_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    segments: Segments,
    window: int | None,
    scale: float | None = None,
    sinks: Tensor | None = None,
) -> Tensor:
    q, k, v = (x.contiguous() for x in (q, k, v))
    layout = segments.query_bounds, segments.key_bounds, segments.longest_query, segments.longest_key
    window_size = (window - 1 if window else -1, 0)
    if sinks is not None:
        return _FlashWithSinks.apply(q, k, v, sinks, layout, window_size, scale)
    out = varlen_attn(q, k, v, *layout, scale=scale, window_size=window_size, enable_gqa=True)
    assert isinstance(out, Tensor)
    return out


class _FlashWithSinks(torch.autograd.Function):
    """The kernel's backward pass is exact if it is given the output and the log-sum-exp that include the sinks.

    Rescaling the output under autograd would be wrong: varlen_attn ignores the gradient of its log-sum-exp.
    """

    @staticmethod
    def forward(
        ctx: Any, q: Tensor, k: Tensor, v: Tensor, sinks: Tensor, layout: Any, window_size: Any, scale: float | None
    ) -> Tensor:
        out, of_keys = varlen_attn(
            q, k, v, *layout, scale=scale, window_size=window_size, enable_gqa=True, return_aux=AuxRequest(lse=True)
        )
        log_sums = torch.logaddexp(of_keys, sinks.float()[:, None])  # [heads, tokens]
        out *= (of_keys - log_sums).exp().T[..., None]
        ctx.save_for_backward(q, k, v, sinks, out, log_sums)
        ctx.options = layout, window_size, scale
        return out

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        q, k, v, sinks, out, log_sums = ctx.saved_tensors
        layout, window_size, scale = ctx.options
        is_causal = window_size == (-1, 0)  # as varlen_attn tells the forward kernel
        random_state = q.new_zeros(2, dtype=torch.uint64)
        of_inputs = torch.ops.torch_attn._varlen_attn_backward(
            gradient.contiguous(), q, k, v, out, log_sums, *layout, is_causal, random_state, scale, list(window_size)
        )
        shares = (sinks.float()[:, None] - log_sums).exp()
        of_sinks = -(shares * (gradient * out).sum(-1, dtype=torch.float32).T).sum(1)
        return *of_inputs, of_sinks.to(sinks.dtype), None, None, None


def plain_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    segments: Segments,
    window: int | None,
    scale: float | None = None,
    sinks: Tensor | None = None,
    softcap: float | None = None,
) -> Tensor:
    fused = sinks is None and not softcap
    if fused and on_gpu(q):  # given grouped heads in float32, torch would fall back to a kernel that keeps every score
        k, v = (x.repeat_interleave(q.size(1) // x.size(1), dim=1) for x in (k, v))
    window = window or segments.longest_key

    def attend_block(q: Tensor, k: Tensor, v: Tensor, mask: Tensor) -> Tensor:
        if fused:
            return F.scaled_dot_product_attention(q, k, v, mask, scale=scale, enable_gqa=True)
        arguments = q, k, v, mask, scale or q.size(-1) ** -0.5, sinks, softcap
        return checkpoint(_written_out, *arguments, use_reentrant=False, preserve_rng_state=False)

    def attend_segment(q: Tensor, k: Tensor, v: Tensor) -> list[Tensor]:
        if fused and q.size(2) == k.size(2) <= window:
            return [F.scaled_dot_product_attention(q, k, v, is_causal=True, scale=scale, enable_gqa=True)]
        outs, stop = [], k.size(2) - q.size(2)
        for block in q.split(_QUERY_BLOCK, 2):
            first, stop = stop, stop + block.size(2)
            start = max(0, first - window + 1)
            mask = segments.mask(block, first, range(start, stop), window)
            outs.append(attend_block(block, k[:, :, start:stop], v[:, :, start:stop], mask))
        return outs

    q, k, v = (x.transpose(0, 1)[None] for x in (q, k, v))
    parts = (q.split(segments.query_lengths, 2), k.split(segments.key_lengths, 2), v.split(segments.key_lengths, 2))
    return torch.cat([block[0].transpose(0, 1) for qkv in zip(*parts, strict=True) for block in attend_segment(*qkv)])


def _written_out(
    q: Tensor, k: Tensor, v: Tensor, mask: Tensor, scale: float, sinks: Tensor | None, softcap: float | None
) -> Tensor:
    """One block of queries, as [1, heads, tokens, dim]. Backward computes it again, so that no scores are kept."""
    k, v = (x.repeat_interleave(q.size(1) // x.size(1), dim=1) for x in (k, v))
    scores = plain_product(q, k.mT) * scale
    if softcap:
        scores = softcap * torch.tanh(scores / softcap)
    scores = scores + mask
    log_sums = scores.logsumexp(-1, keepdim=True)
    if sinks is not None:
        log_sums = torch.logaddexp(log_sums, sinks.float()[:, None, None])
    return (scores - log_sums).exp().to(v.dtype) @ v


def attention_scores(q: Tensor, keys: Tensor) -> Tensor:
    """[a, b, queries, dim] by [a, b, dim, keys], in float32. Qwen2's scores are so large that 16 bits blur them."""
    return (widening_product if has_fast_kernels(q) else plain_product)(q, keys)


def widening_product(a: Tensor, b: Tensor) -> Tensor:
    return torch.bmm(a.flatten(0, 1), b.flatten(0, 1), torch.float32).unflatten(0, a.shape[:2])


def plain_product(a: Tensor, b: Tensor) -> Tensor:
    return a.float() @ b.float()


def add_product(total: Tensor, a: Tensor, b: Tensor) -> None:
    """Add a @ b to a float32 matrix, where possible within the product's own kernel."""
    if a.dtype == total.dtype:
        total.addmm_(a, b)
    elif has_fast_kernels(a) and _adds_widened(a.device, a.dtype):
        torch.addmm(total, a, b, torch.float32, out=total)
    else:
        total += a @ b


@functools.cache
def _adds_widened(device: torch.device, dtype: torch.dtype) -> bool:
    if device.type == "meta":  # it has no values to compare
        return True
    a = (torch.arange(16 * 8, device=device) % 5).view(16, 8).to(dtype)
    total = torch.ones(8, 8, device=device)
    try:
        torch.addmm(total, a.T, a, torch.float32, out=total)
    except RuntimeError:
        return False
    return torch.equal(total, 1 + a.T.float() @ a.float())


def plain_linear(x: Tensor, weights: Tensor, counts: list[int]) -> Tensor:
    return torch.cat([F.linear(part, weight) for part, weight in zip(x.split(counts), weights.unbind(), strict=True)])


@compiled
def swiglu(gate_and_up: Tensor) -> Tensor:
    gate, up = gate_and_up.chunk(2, dim=-1)
    return F.silu(gate).mul_(up)


def router_logits(x: Tensor, weight: Tensor, model: Architecture) -> Tensor:
    """[tokens, experts], in float32 if the model says so."""
    if model.float32_router:  # recomputed, or each layer would keep a float32 copy of its input
        return checkpoint(plain_product, x, weight.T, use_reentrant=False, preserve_rng_state=False)
    return F.linear(x, weight)


def router_probabilities(x: Tensor, weight: Tensor, model: Architecture) -> Tensor:
    return router_logits(x, weight, model).softmax(-1, dtype=torch.float32)


def choose_experts(probabilities: Tensor, model: Architecture) -> tuple[Tensor, Tensor]:
    """Each token's experts, and their weights."""
    weights, chosen = probabilities.topk(model.top_k, dim=-1)
    if model.normalize_top_k:
        weights = weights / weights.sum(-1, keepdim=True).clamp_min(1e-20)
    return chosen, weights


class Rotary:
    """Rotary position embedding for one set of positions, computed once for all layers."""

    def __init__(self, frequencies: Tensor, positions: Tensor, dtype: torch.dtype) -> None:
        angles = positions[:, None, None].float() * frequencies
        cos, sin = angles.cos().to(dtype), angles.sin().to(dtype)
        self.cos, self.sin = torch.cat([cos, cos], -1), torch.cat([-sin, sin], -1)


@compiled
def rotated(x: Tensor, cos: Tensor, sin: Tensor, direction: int) -> Tensor:
    """`x` is [tokens, heads, dim], and `cos` and `sin` are a Rotary's. Direction -1 undoes direction 1."""
    first, second = x.chunk(2, dim=-1)
    swapped = torch.cat([second, first], dim=-1)  # compiled, `roll` would load one element at a time
    return torch.addcmul(x * cos, swapped, sin, value=direction)
