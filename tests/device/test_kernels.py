import contextlib
import math

import pytest
import torch
import torch.nn.functional as F

from suite.batch.microbatch import lay_out
from suite.device import expert_rows, kernels
from suite.device.device import Device, simulation
from suite.models.families import read_architecture
from tests.support import gpu_branches
from tests.support.groups import make_groups

CPU = Device(torch.device("cpu"), gpu=False)


def dense_attention(q, k, v, window):
    behind = torch.arange(len(k) - len(q), len(k))[:, None] - torch.arange(len(k))
    k, v = (x.repeat_interleave(q.size(1) // x.size(1), 1) for x in (k, v))
    scores = torch.einsum("qhd,khd->hqk", q, k) / q.size(-1) ** 0.5
    return torch.einsum(
        "hqk,khd->qhd", scores.masked_fill((behind < 0) | (behind >= window), -torch.inf).softmax(-1), v
    )


def documented_varlen(q, k, v, query_bounds, key_bounds, longest_query, longest_key, *, window_size, enable_gqa, scale):
    """What torch documents for varlen_attn, whose real kernel needs a GPU."""
    assert query_bounds.dtype == key_bounds.dtype == torch.int32 and window_size[1] == 0
    assert enable_gqa and scale is None
    queries, keys = query_bounds.diff().tolist(), key_bounds.diff().tolist()
    assert (longest_query, longest_key) == (max(queries), max(keys))
    window = window_size[0] + 1 or len(k)
    return torch.cat(
        [dense_attention(*qkv, window) for qkv in zip(q.split(queries), k.split(keys), v.split(keys), strict=True)]
    )


@pytest.mark.parametrize("window", [None, 1, 6])
@pytest.mark.parametrize("kernel", ["plain", "flash"])
def test_a_shared_prefix_gives_what_separate_sequences_give(monkeypatch, kernel, window):
    monkeypatch.setattr(kernels, "_QUERY_BLOCK", 4)
    monkeypatch.setattr(kernels, "varlen_attn", documented_varlen)
    monkeypatch.setattr(kernels, "has_fast_kernels", lambda _: kernel != "plain")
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


@pytest.mark.parametrize("window", [None, 6])
def test_sinks_have_exact_gradients_through_the_flash_kernel(window):
    """Merely rescaling the kernel's output gives the right result, but gradients of q and k that are a third off."""
    torch.manual_seed(0)
    inputs = [torch.randn(shape).bfloat16().requires_grad_() for shape in [(19, 4, 8), (19, 2, 8), (19, 2, 8), (4,)]]
    exact = [x.detach().double().requires_grad_() for x in inputs]
    segments = kernels.Segments.of(lay_out(make_groups([(0, [19])]), "last"), CPU)
    probe = torch.randn(19, 4, 8).bfloat16()
    with gpu_branches.simulated() as ran:
        out = kernels.attention(*inputs[:3], segments, window, scale=0.2, sinks=inputs[3])
        got = [out, *torch.autograd.grad(out, inputs, probe)]
    assert ran == ["_flash_attention_forward", "_flash_attention_backward"]

    q, k, v, sinks = exact
    behind = torch.arange(19)[:, None] - torch.arange(19)
    scores = 0.2 * torch.einsum("qhd,khd->hqk", q, k.repeat_interleave(2, 1))
    scores = scores.masked_fill((behind < 0) | (behind >= (window or 19)), -torch.inf)
    weights = torch.cat([scores, sinks[:, None, None].expand(4, 19, 1)], -1).softmax(-1)[..., :-1]
    out = torch.einsum("hqk,khd->qhd", weights, v.repeat_interleave(2, 1))
    for own, want in zip(got, [out, *torch.autograd.grad(out, exact, probe.double())], strict=True):
        assert (own - want).norm() < 0.01 * want.norm()


def test_float32_attention_on_a_gpu_meets_the_needs_of_the_efficient_kernel(monkeypatch):
    """Otherwise torch falls back to a kernel that keeps every score, or reads a mask at a misaligned address."""
    original, masks = F.scaled_dot_product_attention, []

    def efficient_only(q, k, v, mask=None, **options):
        assert q.size(1) == k.size(1) == v.size(1)
        if mask is not None:
            assert mask.storage_offset() % 16 == 0 and mask.stride(0) % 16 == 0 and mask.stride(1) == 1
            masks.append(mask)
        return original(q, k, v, mask, **options)

    monkeypatch.setattr(kernels, "_QUERY_BLOCK", 4)
    batch = lay_out(make_groups([(37, [3, 1, 41]), (0, [5]), (2, [4])]), "last")
    torch.manual_seed(0)
    q, k, v = (torch.randn(len(batch.tokens), heads, 8) for heads in (4, 2, 2))
    for window in (None, 6):
        want = kernels.attention(q, k, v, kernels.Segments.of(batch, CPU), window)
        with gpu_branches.simulated(), monkeypatch.context() as patch:
            patch.setattr(F, "scaled_dot_product_attention", efficient_only)
            torch.testing.assert_close(kernels.attention(q, k, v, kernels.Segments.of(batch, CPU), window), want)
    assert len(masks) > len({mask.untyped_storage().data_ptr() for mask in masks}) > 1


def test_an_unused_expert_gets_a_gradient_of_zero():
    x, weights = torch.ones(5, 8).bfloat16(), torch.ones(4, 16, 8).bfloat16().requires_grad_()
    rows = expert_rows.ExpertRows(torch.tensor([1, 1, 3, 3, 3]), 4)
    with gpu_branches.simulated() as ran:
        rows.linear(x, weights).backward(torch.ones(5, 16).bfloat16())
    assert "_grouped_mm" in ran
    assert torch.equal(weights.grad.float(), torch.tensor([0.0, 2, 0, 3])[:, None, None].expand(4, 16, 8))


@pytest.mark.parametrize("one_by_one", [False, True])
def test_experts_weight_gradients_are_added_in_float32(monkeypatch, one_by_one):
    monkeypatch.setattr(expert_rows, "_WORTH_A_LAUNCH", 1 if one_by_one else 2**30)
    torch.manual_seed(0)
    experts, counts = torch.tensor([1, 1, 3, 3, 3]), [0, 2, 0, 3]
    gradient, x = torch.randint(-3, 4, (5, 16)).bfloat16(), torch.randint(-3, 4, (5, 8)).bfloat16()
    totals = torch.full((4, 16, 8), 1000.25)
    want = totals + torch.einsum("re,ro,ri->eoi", F.one_hot(experts).float(), gradient.float(), x.float())
    with gpu_branches.simulated() as ran:
        expert_rows.ExpertRows(experts, 4, counts).add_weight_gradients(totals, gradient, x)
    assert torch.equal(totals, want)
    assert ("_grouped_mm" in ran) != one_by_one


def test_the_gradients_of_a_rows_copies_are_rounded_once():
    """In bfloat16, 256 + 1 is 256."""
    index, upstream = torch.zeros(400, dtype=torch.long), torch.ones(400, 1).bfloat16()
    x = torch.zeros(1, 1).bfloat16().requires_grad_()
    with gpu_branches.simulated():
        assert torch.autograd.grad(x.index_select(0, index), x, upstream)[0].item() == 256
        assert torch.autograd.grad(kernels.copy_rows(x, index), x, upstream)[0].item() == 400


def test_a_float32_router_tells_apart_what_bfloat16_rounds_together(tiny_model):
    """The logits are 256 and 257."""
    model = read_architecture(tiny_model("mixtral"))
    x = torch.ones(1, 2).bfloat16().requires_grad_()
    weight = torch.tensor([[256, 0], [256, 1]]).bfloat16().requires_grad_()
    assert kernels.router_probabilities(x, weight, model).tolist() == [[0.5, 0.5]]

    second = kernels.router_probabilities(x, weight, model.with_router_dtype("fp32"))[0, 1]
    want = 1 / (1 + math.exp(-1))
    assert second.item() == pytest.approx(want)
    second.backward()
    slope = want * (1 - want)
    assert weight.grad.flatten().tolist() == pytest.approx([-slope, -slope, slope, slope], rel=0.005)


def test_a_product_is_added_in_float32_whether_or_not_the_kernel_can(monkeypatch):
    """torch has no CPU kernel that widens, so without the stand-ins this is the case of a GPU that refuses."""
    monkeypatch.setattr(simulation, "gpu_branches", True)
    a = torch.ones(2, 8, dtype=torch.bfloat16)
    for context in (contextlib.nullcontext([]), gpu_branches.simulated()):
        total = torch.full((2, 2), 1000.25)
        with context as ran:
            kernels.add_product(total, a, a.T)
        assert total.tolist() == [[1008.25] * 2] * 2
    assert ran == ["addmm.dtype_out"] * 2  # the trial, and the product
