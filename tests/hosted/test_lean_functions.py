"""The lean rotation and the experts' lean gates, against transformers' own functions."""

import importlib

import pytest
import torch

from suite.hosted import rotation_block
from suite.hosted.build import meta_model
from suite.hosted.expert_block import is_experts
from suite.hosted.pointwise_block import lean_gate
from tests.support import hosted


def assert_same(lean, own, *inputs):
    got, want = lean(*inputs), own(*inputs)
    upstream = torch.randn_like(want)
    assert type(got.grad_fn) is not type(want.grad_fn)
    torch.testing.assert_close(
        [got, *torch.autograd.grad(got, inputs, upstream)], [want, *torch.autograd.grad(want, inputs, upstream)]
    )


def rotation_of(family):
    return importlib.import_module(f"transformers.models.{family}.modeling_{family}").apply_rotary_pos_emb


@pytest.mark.parametrize(("family", "width"), [("qwen3", 16), ("olmo2", 16), ("qwen3_5", 4), ("gpt_oss", 8)])
def test_the_rotation_equals_the_familys(family, width):
    own = rotation_of(family)
    lean = rotation_block.lean_rotation(own)
    cos, sin = torch.randn(2, 1, 5, width)
    x = torch.randn(1, 3, 5, 16, requires_grad=True)
    assert_same(lambda x: lean(x, x, cos, sin)[1], lambda x: own(x, x, cos, sin)[1], x)


def test_another_rotation_or_another_call_stays_the_familys():
    assert rotation_block.lean_rotation(rotation_of("cohere")) is None  # it turns neighbouring elements
    own = rotation_of("qwen3")
    x, (cos, sin) = torch.randn(1, 5, 5, 16), torch.randn(2, 1, 5, 16)
    lean = rotation_block.lean_rotation(own)
    torch.testing.assert_close(lean(x, x, cos, sin, unsqueeze_dim=2), own(x, x, cos, sin, unsqueeze_dim=2))


def test_a_hosted_attention_calls_the_lean_rotation(monkeypatch):
    model, tokens, calls = hosted.model("smollm3"), torch.arange(5)[None], []
    want = model(tokens).logits
    rotate = rotation_block.rotate
    monkeypatch.setattr(rotation_block, "rotate", lambda x, *rest: calls.append(len(x)) or rotate(x, *rest))
    rotation_block.host(model)
    torch.testing.assert_close(model(tokens).logits, want)
    assert calls.count(5) == 2 * 3  # queries and keys, in the layers that have RoPE
    hosted.model("smollm3")(tokens)
    assert calls.count(5) == 2 * 3


def experts_of(family, **overrides):
    return next(filter(is_experts, meta_model(hosted.config(family, **overrides), torch.float32).modules()))


@pytest.mark.parametrize("family", ["qwen3_next", "gpt_oss"])
def test_the_experts_gate_equals_the_familys(family):
    experts = experts_of(family)
    gate_up = (6 * torch.randn(9, 12)).requires_grad_()  # a quarter of them beyond gpt-oss's limit
    weights = torch.rand(9, 1, requires_grad=True)
    assert_same(lean_gate(experts), lambda x, weights: experts._apply_gate(x) * weights, gate_up, weights)


def test_another_activation_stays_the_familys():
    assert lean_gate(experts_of("qwen3_next", hidden_act="gelu")) is None
