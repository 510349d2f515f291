import pytest
import torch

from suite.batch.microbatch import lay_out
from suite.common.errors import RunError
from suite.device import kernels
from suite.device.device import Device
from suite.models.families import read_architecture
from tests.support.groups import make_groups

CPU = Device(torch.device("cpu"), gpu=False)


def dense_attention(q, k, v, window):
    behind = torch.arange(len(k) - len(q), len(k))[:, None] - torch.arange(len(k))
    k, v = (x.repeat_interleave(q.size(1) // x.size(1), 1) for x in (k, v))
    scores = torch.einsum("qhd,khd->hqk", q, k) / q.size(-1) ** 0.5
    return torch.einsum(
        "hqk,khd->qhd", scores.masked_fill((behind < 0) | (behind >= window), -torch.inf).softmax(-1), v
    )


def documented_varlen(q, k, v, query_bounds, key_bounds, longest_query, longest_key, *, window_size, enable_gqa=False):
    """What torch documents for varlen_attn, whose real kernel needs a GPU."""
    assert query_bounds.dtype == key_bounds.dtype == torch.int32 and window_size[1] == 0
    assert enable_gqa == kernels._HAS_GQA
    queries, keys = query_bounds.diff().tolist(), key_bounds.diff().tolist()
    assert (longest_query, longest_key) == (max(queries), max(keys))
    window = window_size[0] + 1 or len(k)
    return torch.cat(
        [dense_attention(*qkv, window) for qkv in zip(q.split(queries), k.split(keys), v.split(keys), strict=True)]
    )


@pytest.mark.parametrize("window", [None, 1, 6])
@pytest.mark.parametrize("kernel", ["plain", "flash", "flash without enable_gqa"])
def test_a_shared_prefix_gives_what_separate_sequences_give(monkeypatch, kernel, window):
    monkeypatch.setattr(kernels, "_QUERY_BLOCK", 4)
    monkeypatch.setattr(kernels, "varlen_attn", documented_varlen)
    monkeypatch.setattr(kernels, "has_fast_kernels", lambda _: kernel != "plain")
    monkeypatch.setattr(kernels, "_HAS_GQA", kernel == "flash")
    groups = make_groups([(7, [3, 1, 11]), (0, [5]), (2, [4])])
    batch = lay_out(groups, "last")
    torch.manual_seed(0)
    q, k, v = inputs = [torch.randn(len(batch.tokens), heads, 8, requires_grad=True) for heads in (4, 2, 2)]

    got = kernels.attention(q, k, v, kernels.Segments.of(batch, CPU), window, keep=window == 1)
    want = torch.zeros_like(q)
    for group in groups:
        for branch in group.branches:
            places = torch.tensor([batch.tokens.tolist().index(token) for token in (*group.prefix, *branch.tokens)])
            want = want.index_copy(0, places, dense_attention(q[places], k[places], v[places], window or 99))
    probe = torch.randn_like(got)
    torch.testing.assert_close(
        [got, *torch.autograd.grad(got, inputs, probe)], [want, *torch.autograd.grad(want, inputs, probe)]
    )


def test_the_start_up_check_accepts_right_kernels_and_stops_wrong_ones(monkeypatch, tiny_model):
    """The grouped product here is torch's real one, which has a CPU version."""
    model = read_architecture(tiny_model("mixtral"))
    monkeypatch.setattr(kernels, "has_fast_kernels", lambda _: True)
    monkeypatch.setattr(kernels, "varlen_attn", documented_varlen)
    monkeypatch.setattr(torch, "bmm", lambda a, b, dtype: a.to(dtype) @ b.to(dtype))  # it has no CPU kernel
    kernels.check_kernels(CPU, torch.bfloat16, model)

    def ignores_the_window(*arguments, window_size, **options):
        return documented_varlen(*arguments, window_size=(-1, 0), **options)

    monkeypatch.setattr(kernels, "varlen_attn", ignores_the_window)
    with pytest.raises(RunError, match="flash_attention differs from its plain version"):
        kernels.check_kernels(CPU, torch.bfloat16, model)
