"""Make a process without a GPU take the branches that a GPU takes.

In workers: `harness.train(..., probes=["tests.support.gpu_branches"])`, or `harness.probed_python` under srun.
In this process: `with gpu_branches.simulated() as ran:`.

Only the innermost CUDA operations have stand-ins, which make the real kernels' checks of their inputs. torch's own
varlen_attn, its autograd, grouped_mm and Dynamo run. fla-core's one function has a stand-in too.
The stand-ins also have CUDA's two known traps: a 16-bit atomic
sum is rounded after each term, in no fixed order, and a grouped product leaves an empty group's output unwritten.
"""

import contextlib
import itertools
import os
import random
import warnings
from unittest import mock

import torch

from suite.device import decoding, delta_rule, expert_gates, expert_rows, kernels, norm_and_gate, rotation
from suite.device.compiled import OPTIONS, compiled
from suite.device.device import simulation
from suite.engine import divergence, pointwise, vocabulary
from suite.rollout import network

_FOR_LIFE = contextlib.ExitStack()


def install(folder):
    """For the rest of this process. `ran(folder)` then names the fast kernels that it used."""

    def note(name):
        with (folder / f"kernels-{os.getpid()}.txt").open("a") as file:
            print(name, file=file)

    _FOR_LIFE.enter_context(simulated(note))


def ran(folder):
    """Each worker's calls of stand-ins and of compiled functions, by name and in order."""
    return [path.read_text().splitlines() for path in sorted(folder.glob("kernels-*.txt"))]


def compiled_functions(everything=False):
    """Those of dense layers and the log-probabilities. `everything` adds experts, hosted layers and distillation."""
    modules = [decoding, kernels, network, norm_and_gate, pointwise, vocabulary]
    if everything:
        modules += [delta_rule, divergence, expert_gates, expert_rows, rotation]
    return {each for module in modules for each in vars(module).values() if isinstance(each, compiled)}


@contextlib.contextmanager
def simulated(note=None, backend="eager"):
    """Gives the list of the kernels that ran. `backend` is torch.compile's: by default Dynamo's graph runs as it is."""
    calls = []
    note = note or calls.append

    def noted(name, function):
        def call(*args, **kwargs):
            result = function(*args, **kwargs)
            note(name)
            return result

        return call

    def compiler(function):
        options = OPTIONS | {"recompile_limit": 8}  # so that a kernel which follows the lengths shows in a short run
        return noted(f"compiled {function.__name__}", torch.compile(function, backend=backend, **options))

    with (
        torch.library._scoped_library("aten", "IMPL") as library,
        mock.patch.multiple(simulation, gpu_branches=True, compiler=compiler),
        mock.patch.object(delta_rule, "fla_kernel", lambda: noted("chunk_gated_delta_rule", _chunk_gated_delta_rule)),
        torch.compiler.set_stance("default"),
    ):
        with warnings.catch_warnings(action="ignore"):  # of overriding torch's kernels
            for name, stand_in in _stand_ins().items():
                library.impl(name, noted(name, stand_in), "CPU")
            for name, stand_in in _atomic_sums(note).items():
                library.impl(name, stand_in, "CPU")
        try:
            _forget_checks()
            yield calls
        finally:
            _forget_checks()


def _forget_checks():
    kernels._adds_widened.cache_clear()
    decoding.can_attend_to_pages.cache_clear()


def _stand_ins():
    return {
        "_flash_attention_forward": _flash_forward,
        "_flash_attention_backward": _flash_backward,
        "bmm.dtype": _widening_bmm,
        "addmm.dtype_out": _widening_addmm,
        "_grouped_mm": _leaving_empty_groups(_cpu_kernel("_grouped_mm")),
    }


def _cpu_kernel(name):
    kernel = torch.library.get_kernel(f"aten::{name}", "CPU")
    keys = torch.DispatchKeySet(torch.DispatchKey.CPU)
    return lambda *args, **kwargs: kernel.call_boxed(keys, *args, **kwargs)


def _check_flash(q, k, v, query_bounds, key_bounds, longest_query, longest_key, dropout):
    assert q.dtype == k.dtype == v.dtype == torch.bfloat16 and not dropout
    assert query_bounds.dtype == key_bounds.dtype == torch.int32
    assert query_bounds.is_contiguous() and key_bounds.is_contiguous()
    assert all(x.stride(-1) == 1 and x.untyped_storage().nbytes() for x in (q, k, v))
    assert q.size(2) % 8 == 0 and q.size(2) <= 256 and q.size(1) % k.size(1) == 0
    assert len(query_bounds) == len(key_bounds) > 1
    assert query_bounds[-1] == len(q) and key_bounds[-1] == len(k)
    assert longest_query >= query_bounds.diff().max() and longest_key >= key_bounds.diff().max()


def _segments(q, k, v, query_bounds, key_bounds, window_size_left=None, window_size_right=None, scale=None, **unused):
    """Each segment's queries, keys and values in float32, with as many heads each, and its scores."""
    assert window_size_right == 0 or window_size_left is window_size_right is None
    assert all(value is None for value in unused.values()), unused
    k, v = (x.repeat_interleave(q.size(1) // x.size(1), 1) for x in (k, v))
    lengths = [bounds.diff().tolist() for bounds in (query_bounds, key_bounds, key_bounds)]
    for queries, keys, values in zip(
        *(x.float().split(n) for x, n in zip((q, k, v), lengths, strict=True)), strict=True
    ):
        behind = torch.arange(len(keys) - len(queries), len(keys))[:, None] - torch.arange(len(keys))
        hidden = (behind < 0) & (window_size_right == 0)
        if window_size_left is not None and window_size_left >= 0:
            hidden |= behind > window_size_left
        scores = torch.einsum("qhd,khd->hqk", queries, keys) * (scale or q.size(-1) ** -0.5)
        yield queries, keys, values, scores.masked_fill(hidden, -torch.inf)


def _flash_forward(q, k, v, query_bounds, key_bounds, longest_query, longest_key, dropout, causal, debug, **options):
    assert all(x.stride(-1) == 1 for x in (k, v)) and key_bounds.dtype == torch.int32 and key_bounds[-1] <= len(k)
    if (counts := options.pop("seqused_k", None)) is not None:
        assert counts.dtype == torch.int32 and counts.is_contiguous() and len(counts) == len(key_bounds) - 1
        assert not causal and counts.min() > 0 and (counts <= key_bounds.diff()).all()
        used = torch.cat([start + torch.arange(count) for start, count in zip(key_bounds[:-1], counts, strict=True)])
        k, v, key_bounds = k[used], v[used], torch.cat([counts.new_zeros(1), counts.cumsum(0, dtype=torch.int32)])
    _check_flash(q, k, v, query_bounds, key_bounds, longest_query, longest_key, dropout)
    segments = list(_segments(q, k, v, query_bounds, key_bounds, **options))
    out = torch.cat([torch.einsum("hqk,khd->qhd", scores.softmax(-1), values) for _, _, values, scores in segments])
    log_sums = torch.cat([scores.logsumexp(-1) for *_, scores in segments], dim=1)
    return out.to(q.dtype).contiguous(), log_sums, torch.zeros(2), torch.zeros(()), torch.zeros(0)


def _flash_backward(gradient, q, k, v, out, log_sums, query_bounds, key_bounds, *more, **options):
    """Like the real one, it trusts the output and the log-sum-exp that it is given."""
    _check_flash(q, k, v, query_bounds, key_bounds, *more[:3])
    assert gradient.dtype == q.dtype and gradient.shape == out.shape == q.shape
    segments = _segments(q, k, v, query_bounds, key_bounds, **options)
    assert log_sums.dtype == torch.float32 and log_sums.shape == (q.size(1), len(q)) and log_sums.is_contiguous()
    parts = (x.float().split(query_bounds.diff().tolist()) for x in (gradient, out, log_sums.T))
    of_q, of_k, of_v = [], [], []
    for (queries, keys, values, scores), of_out, own_out, own_log_sums in zip(segments, *parts, strict=True):
        weights = (scores - own_log_sums.T[..., None]).exp()
        of_weights = torch.einsum("qhd,khd->hqk", of_out, values)
        of_scores = weights * (of_weights - (of_out * own_out).sum(-1).T[..., None])
        of_scores *= options.get("scale") or q.size(-1) ** -0.5
        of_q.append(torch.einsum("hqk,khd->qhd", of_scores, keys))
        of_k.append(torch.einsum("hqk,qhd->khd", of_scores, queries).unflatten(1, (k.size(1), -1)).sum(2))
        of_v.append(torch.einsum("hqk,qhd->khd", weights, of_out).unflatten(1, (k.size(1), -1)).sum(2))
    return tuple(torch.cat(x).to(q.dtype).contiguous() for x in (of_q, of_k, of_v))


def _chunk_gated_delta_rule(
    q, k, v, g, beta, *, initial_state, output_final_state, use_qk_l2norm_in_kernel, cu_seqlens, cu_seqlens_cpu
):
    """What fla-core 0.6 documents and checks, one token at a time."""
    assert q.dtype == k.dtype == v.dtype == torch.bfloat16 and output_final_state and use_qk_l2norm_in_kernel
    assert len(q) == 1 and q.shape == k.shape and g.shape == beta.shape == v.shape[:3] and v.size(2) % q.size(2) == 0
    assert cu_seqlens.dtype == torch.int64 and cu_seqlens.device == q.device and cu_seqlens_cpu.device.type == "cpu"
    bounds = cu_seqlens_cpu.tolist()
    shape = (len(bounds) - 1, v.size(2), k.size(3), v.size(3))
    states = q.new_zeros(shape, dtype=torch.float32) if initial_state is None else initial_state
    assert bounds[0] == 0 and bounds[-1] == q.size(1) and states.shape == shape and states.dtype == torch.float32
    q, k = (x[0].float().repeat_interleave(v.size(2) // x.size(2), 1) for x in (q, k))
    q, k = (x / (x.square().sum(-1, keepdim=True) + 1e-6).sqrt() for x in (q, k))
    tokens = zip(
        q[:, :, None],
        k[..., None],
        v[0, :, :, None],
        g[0, ..., None, None].exp(),
        beta[0, ..., None, None],
        strict=True,
    )
    outs, ends = [], []
    for state, (start, stop) in zip(states, itertools.pairwise(bounds), strict=True):
        for query, key, value, kept, rate in itertools.islice(tokens, stop - start):
            state = kept * state
            state = state + rate * key * (value - key.mT @ state)
            outs.append((query @ state)[:, 0])
        ends.append(state)
    return (torch.stack(outs)[None] * q.size(-1) ** -0.5).to(v.dtype), torch.stack(ends)


def _widening_bmm(a, b, dtype):
    assert a.dtype == b.dtype == torch.bfloat16 and dtype == torch.float32
    return torch.bmm(a.float(), b.float())


def _widening_addmm(total, a, b, dtype, *, out):
    assert a.dtype == b.dtype == torch.bfloat16 and total.dtype == out.dtype == dtype == torch.float32
    return out.copy_(total + a.float() @ b.float())


def _leaving_empty_groups(kernel):
    """On a B200 an empty group's weight gradient is whatever the memory held: pytorch issue 172439."""

    def grouped_mm(a, b, offs=None, bias=None, out_dtype=None):
        assert a.dtype == b.dtype == torch.bfloat16 and offs.dtype == torch.int32
        out = kernel(a, b, offs, bias, out_dtype)
        if a.dim() == b.dim() == 2:
            out[offs.diff(prepend=offs.new_zeros(1)) == 0] = torch.nan
        return out

    return grouped_mm


def _atomic_sums(note):
    """index_add and scatter_add, which are also the backward passes of index_select and gather."""
    shuffle = random.SystemRandom().shuffle  # a seed would give every pass the same order

    def stand_in(name, in_place):
        kernel, add_in_place = _cpu_kernel(name + "_" if in_place else name), _cpu_kernel(name + "_")

        def add(total, dim, index, source, **options):
            if total.dtype != torch.bfloat16:
                return kernel(total, dim, index, source, **options)
            index_dim = dim if name == "scatter_add" else 0
            if (index.sort(index_dim).values.diff(dim=index_dim) == 0).any():
                note("colliding 16-bit atomics")
            total = total if in_place else total.clone()
            shuffle(order := list(range(index.size(index_dim))))
            for place in order:
                add_in_place(total, dim, index.narrow(index_dim, place, 1), source.narrow(dim, place, 1), **options)
            return total

        return add

    names = ("index_add", "scatter_add")
    return {name: stand_in(name, False) for name in names} | {f"{name}_": stand_in(name, True) for name in names}
