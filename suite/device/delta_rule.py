"""The gated delta rule, the recurrence of DeltaNet layers. For each token and head, with q and k of unit length:

    state = exp(decay) * state
    state = state + beta * outer(k, v - k @ state)
    out = q @ state / sqrt(key dim)

q and k are [tokens, key heads, dim], of any length, and v is [tokens, heads, dim]. A key head serves consecutive heads.
decay and beta are [tokens, heads]. A state is [heads, key dim, value dim], in float32.
"""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from suite.batch.groups import Array
from suite.common.notices import notify
from suite.device.compiled import compiled
from suite.device.device import Device, has_fast_kernels

_CHUNK = 64  # tokens that the plain version takes at once


@dataclass(frozen=True)
class Runs:
    """Stretches of tokens that lie end to end, each with a state of its own."""

    lengths: list[int]
    bounds: Tensor
    host_bounds: Tensor
    device: Device

    @classmethod
    def of(cls, lengths: list[int], device: Device) -> "Runs":
        bounds = np.cumsum([0, *lengths])
        return cls(lengths, device.put(bounds), torch.from_numpy(bounds), device)

    @functools.cached_property
    def rounds(self) -> "_Rounds":
        return _Rounds(np.array(self.lengths), self.device)


class _Rounds:
    """For the plain version, which takes the next chunk of every unfinished run at once. The longest comes first."""

    def __init__(self, lengths: Array, device: Device) -> None:
        order = np.argsort(-lengths, kind="stable")
        starts = (np.cumsum(lengths) - lengths)[order, None]
        lengths, padding = lengths[order, None], lengths.sum()
        places = []
        for done in range(0, lengths.max(), _CHUNK):
            steps = np.arange(done, min(done + _CHUNK, lengths.max()))
            unfinished = (lengths > done).sum()
            places.append(np.where(steps < lengths, starts + steps, padding)[:unfinished])
        flat = np.concatenate([each.ravel() for each in places])
        self.shapes = [each.shape for each in places]  # the runs and the tokens of each round
        self.tokens = device.put(flat)
        self.tokens_back = device.put(flat.argsort()[:padding])
        self.runs = device.put(order)
        self.runs_back = device.put(order.argsort())

    def split(self, x: Tensor) -> list[Tensor]:
        """From [tokens, heads, ...] to each round's [runs, heads, tokens, ...]. Zeros, which change no state, pad."""
        padded = torch.cat([x.float(), x.new_zeros(1, *x.shape[1:], dtype=torch.float32)])
        parts = padded.index_select(0, self.tokens).split([runs * tokens for runs, tokens in self.shapes])
        return [part.unflatten(0, shape).transpose(1, 2) for part, shape in zip(parts, self.shapes, strict=True)]


def scan(
    q: Tensor, k: Tensor, v: Tensor, decay: Tensor, beta: Tensor, states: Tensor | None, runs: Runs
) -> tuple[Tensor, Tensor]:
    """The outputs, and each run's last state. Without `states`, each starts from zeros."""
    kernel = fla_scan if has_fast_kernels(q) and fla_kernel() else plain_scan
    return kernel(q, k, v, decay, beta, states, runs)


def step(q: Tensor, k: Tensor, v: Tensor, decay: Tensor, beta: Tensor, states: Tensor) -> Tensor:
    """One token for each of `states`, which are changed in place. One product reads them for both q and k."""
    units = _stacked_units(q, k, v.size(1))
    return _write_token(v, decay, beta, units, units @ states, states)


@compiled
def _stacked_units(q: Tensor, k: Tensor, heads: int) -> Tensor:
    return torch.stack(_unit_vectors(q, k, heads), dim=2)


@compiled
def _write_token(v: Tensor, decay: Tensor, beta: Tensor, units: Tensor, reads: Tensor, states: Tensor) -> Tensor:
    """`reads` is what the `units`, q and k, find in the states before these decay."""
    kept = decay.float().exp()[..., None, None]
    (q, k), (of_q, of_k) = units.unbind(2), (reads * kept).unbind(2)
    correction = beta[..., None] * (v - of_k)
    states.mul_(kept).addcmul_(k[..., None], correction[:, :, None])
    return torch.addcmul(of_q, (q * k).sum(-1, keepdim=True), correction).to(v.dtype)


@functools.cache
def fla_kernel() -> Callable[..., Any] | None:
    try:
        from fla.ops.gated_delta_rule import chunk_gated_delta_rule
    except ImportError as error:
        notify(
            f"DeltaNet layers will be far slower and take more memory, since fla-core cannot be imported ({error}). "
            "Install it with `pip install fla-core`."
        )
        return None
    return chunk_gated_delta_rule


def fla_scan(
    q: Tensor, k: Tensor, v: Tensor, decay: Tensor, beta: Tensor, states: Tensor | None, runs: Runs
) -> tuple[Tensor, Tensor]:
    kernel = fla_kernel()
    assert kernel
    out, states = kernel(
        *(x[None] for x in (q, k, v, decay, beta)),
        initial_state=states,
        output_final_state=True,
        use_qk_l2norm_in_kernel=True,
        cu_seqlens=runs.bounds,
        cu_seqlens_cpu=runs.host_bounds,  # or the host would wait for the device's
    )
    return out.squeeze(0), states


def plain_scan(
    q: Tensor, k: Tensor, v: Tensor, decay: Tensor, beta: Tensor, states: Tensor | None, runs: Runs
) -> tuple[Tensor, Tensor]:
    q, k = _unit_vectors(q, k, v.size(1))
    if states is None:
        states = q.new_zeros(len(runs.lengths), v.size(1), k.size(2), v.size(2))
    rounds = runs.rounds
    states = states.float().index_select(0, rounds.runs)
    outs, ends = [], []
    for chunk in zip(*map(rounds.split, (q, k, v, decay, beta)), strict=True):
        unfinished = len(chunk[0])
        states, finished = states.split([unfinished, len(states) - unfinished])
        ends.append(finished.clone())  # a view would keep all of this round's states
        out, states = _chunk(states, *chunk)
        outs.append(out.transpose(1, 2).flatten(0, 1))
    out = torch.cat(outs).index_select(0, rounds.tokens_back)
    return out.to(v.dtype), torch.cat([states, *reversed(ends)]).index_select(0, rounds.runs_back)


def _unit_vectors(q: Tensor, k: Tensor, heads: int) -> tuple[Tensor, Tensor]:
    """In float32 and for each of the values' heads. The queries are scaled too."""

    def unit(x: Tensor) -> Tensor:
        x = x * (x.square().sum(-1, keepdim=True) + 1e-6).rsqrt()
        return x.repeat_interleave(heads // x.size(1), dim=1)

    return unit(q.float()) * q.size(-1) ** -0.5, unit(k.float())


def _chunk(state: Tensor, q: Tensor, k: Tensor, v: Tensor, decay: Tensor, beta: Tensor) -> tuple[Tensor, Tensor]:
    """Runs and heads come first. Each token's correction depends on the earlier ones', which is a triangular system."""
    from_start = decay.cumsum(-1).exp()[..., None]
    # The decay from token j to token i is summed on its own: a difference of two long sums would lose digits.
    between = decay[..., None].expand(*decay.shape, decay.size(-1)).tril(-1).cumsum(-2).exp().tril()
    beta = beta[..., None]
    corrections = torch.linalg.solve_triangular(
        beta * between * (k @ k.mT), beta * (v - from_start * (k @ state)), upper=False, unitriangular=True
    )
    out = from_start * (q @ state) + (between * (q @ k.mT)) @ corrections
    return out, from_start[..., -1:, :] * state + (between[..., -1, :, None] * k).mT @ corrections
