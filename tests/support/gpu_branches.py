"""Make a process without a GPU take the branches that a GPU takes.

In workers: `harness.train(..., probes=["tests.support.gpu_branches"])`, or `harness.probed_python` under srun.
In this process: `with gpu_branches.simulated() as ran:`.

Only the innermost CUDA operations have stand-ins, which make the real kernels' checks of their inputs. torch's own
varlen_attn, its autograd, grouped_mm and Dynamo run. The stand-ins also have CUDA's two known traps: a 16-bit atomic
sum is rounded after each term, in no fixed order, and a grouped product leaves an empty group's output unwritten.
"""

import contextlib
import os
import random
import warnings
from unittest import mock

import torch

from suite.device import kernels
from suite.device.compiled import compiled
from suite.device.device import simulation
from suite.engine import pointwise, vocabulary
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


def compiled_functions():
    modules = (kernels, network, pointwise, vocabulary)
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
        return noted(f"compiled {function.__name__}", torch.compile(function, dynamic=True, backend=backend))

    with (
        torch.library._scoped_library("aten", "IMPL") as library,
        mock.patch.multiple(simulation, gpu_branches=True, compiler=compiler),
        torch.compiler.set_stance("default"),
    ):
        with warnings.catch_warnings(action="ignore"):  # of overriding torch's kernels
            for name, stand_in in _stand_ins().items():
                library.impl(name, noted(name, stand_in), "CPU")
            for name, stand_in in _atomic_sums(note).items():
                library.impl(name, stand_in, "CPU")
        try:
            kernels._adds_widened.cache_clear()
            yield calls
        finally:
            kernels._adds_widened.cache_clear()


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
    """Each segment's queries, keys and values in float32, with as many heads each, and its attention weights."""
    assert window_size_right == 0 and scale is None
    assert all(value is None for value in unused.values()), unused
    k, v = (x.repeat_interleave(q.size(1) // x.size(1), 1) for x in (k, v))
    lengths = [bounds.diff().tolist() for bounds in (query_bounds, key_bounds, key_bounds)]
    for queries, keys, values in zip(
        *(x.float().split(n) for x, n in zip((q, k, v), lengths, strict=True)), strict=True
    ):
        behind = torch.arange(len(keys) - len(queries), len(keys))[:, None] - torch.arange(len(keys))
        hidden = behind < 0
        if window_size_left >= 0:
            hidden |= behind > window_size_left
        scores = torch.einsum("qhd,khd->hqk", queries, keys) / q.size(-1) ** 0.5
        yield queries, keys, values, scores.masked_fill(hidden, -torch.inf).softmax(-1)


def _flash_forward(q, k, v, query_bounds, key_bounds, longest_query, longest_key, dropout, causal, debug, **options):
    _check_flash(q, k, v, query_bounds, key_bounds, longest_query, longest_key, dropout)
    segments = _segments(q, k, v, query_bounds, key_bounds, **options)
    out = torch.cat([torch.einsum("hqk,khd->qhd", weights, values) for _, _, values, weights in segments])
    log_sums = torch.zeros(q.size(1), len(q))  # only the backward kernel reads them, and its stand-in does not
    return out.to(q.dtype).contiguous(), log_sums, torch.zeros(2), torch.zeros(()), torch.zeros(0)


def _flash_backward(gradient, q, k, v, out, log_sums, query_bounds, key_bounds, *more, **options):
    _check_flash(q, k, v, query_bounds, key_bounds, *more[:3])
    assert gradient.dtype == q.dtype and gradient.shape == out.shape == q.shape
    segments = _segments(q, k, v, query_bounds, key_bounds, **options)
    parts = gradient.float().split(query_bounds.diff().tolist())
    of_q, of_k, of_v = [], [], []
    for (queries, keys, values, weights), of_out in zip(segments, parts, strict=True):
        of_weights = torch.einsum("qhd,khd->hqk", of_out, values)
        of_scores = weights * (of_weights - (of_weights * weights).sum(-1, keepdim=True)) / q.size(-1) ** 0.5
        of_q.append(torch.einsum("hqk,khd->qhd", of_scores, keys))
        of_k.append(torch.einsum("hqk,qhd->khd", of_scores, queries).unflatten(1, (k.size(1), -1)).sum(2))
        of_v.append(torch.einsum("hqk,qhd->khd", weights, of_out).unflatten(1, (k.size(1), -1)).sum(2))
    return tuple(torch.cat(x).to(q.dtype).contiguous() for x in (of_q, of_k, of_v))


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
