"""The hand-written backward passes against autograd, as they are and through the compiler's front end."""

import types

import pytest
import torch
import torch.nn.functional as F
from transformers import LlamaConfig
from transformers.models.llama.modeling_llama import LlamaRotaryEmbedding, apply_rotary_pos_emb

from suite.common import notices
from suite.device import compiled, kernels, norm_and_gate
from suite.device.device import simulation
from suite.engine import pointwise, vocabulary
from tests.support.gpu_branches import compiled_functions

ALONE = types.SimpleNamespace(size=lambda: 1)
FUNCTIONS = {each for each in compiled_functions() if not each.plain.__module__.endswith("decoding")}


@pytest.fixture
def compile_with(monkeypatch):
    """In float32, so that the comparison with autograd stays tight."""

    def start(backend):
        monkeypatch.setattr(compiled, "has_fast_kernels", lambda _: True)
        monkeypatch.setattr(simulation, "compiler", lambda f: torch.compile(f, backend=backend, **compiled.OPTIONS))
        for function in FUNCTIONS:
            monkeypatch.setattr(function, "failed", False)

    with torch.compiler.set_stance("default"):
        yield start
    torch.compiler.reset()


def gated(gate_and_up):
    return F.silu(gate_and_up[..., :6]) * gate_and_up[..., 6:]


def assert_same(own, reference, *shapes):
    inputs = [torch.randn(shape, requires_grad=True) for shape in shapes]
    got, want = own(*inputs), reference(*inputs)
    probe = torch.randn_like(want)
    torch.testing.assert_close(
        [got, *torch.autograd.grad(got, inputs, probe)], [want, *torch.autograd.grad(want, inputs, probe)]
    )


def check_all(tokens):
    torch.manual_seed(0)
    assert_same(
        lambda x, weight: norm_and_gate.rms_norm(x, weight, 1e-2),
        lambda x, weight: F.rms_norm(x, (8,), weight, 1e-2),
        (tokens, 3, 8),
        (8,),
    )
    assert_same(pointwise.SwiGLU(), gated, (tokens, 1, 12))
    assert_same(norm_and_gate.gated, lambda gate, up: F.silu(gate) * up, (tokens, 6), (tokens, 6))
    assert_same(
        lambda gate, up: norm_and_gate.gated(gate, up, gelu=True),
        lambda gate, up: F.gelu(gate, approximate="tanh") * up,
        (tokens, 6),
        (tokens, 6),
    )
    embedding = LlamaRotaryEmbedding(LlamaConfig(hidden_size=8, num_attention_heads=1))
    positions = torch.arange(tokens) * 7
    cos, sin = (x[0] for x in embedding(torch.zeros(0), positions[None]))
    rotary = kernels.Rotary(embedding.inv_freq, positions, torch.float32)
    assert_same(
        lambda x: pointwise.rotate(x, rotary), lambda x: apply_rotary_pos_emb(x, x, cos, sin)[0], (tokens, 3, 8)
    )
    norm = pointwise.RMSNorm(types.SimpleNamespace(params_dtype=torch.float32, sequence_parallel=False), 8, 1e-2)
    assert_same(
        lambda x, weight: torch.func.functional_call(norm, {"weight": weight}, (x, rotary)),
        lambda x, weight: apply_rotary_pos_emb(F.rms_norm(x, (8,), weight, 1e-2), x, cos, sin)[0],
        (tokens, 3, 8),
        (8,),
    )

    weight, labels, shard = torch.randn(21, 8), torch.randint(20, (tokens,)), vocabulary.VocabShard(20, 0.7, 99, ALONE)
    assert_same(
        lambda hidden: vocabulary.LogProbs.apply(hidden, weight, labels, shard)[:, 0],
        lambda hidden: -F.cross_entropy(hidden @ weight[:20].T / 0.7, labels, reduction="none"),
        (tokens, 8),
    )


def test_the_plain_functions_equal_autograd():
    check_all(5)


@pytest.mark.slow
def test_each_function_compiles_to_one_graph_for_all_lengths(compile_with):
    graphs = []

    def backend(graph, inputs):
        graphs.append(graph)
        return graph

    compile_with(backend)
    check_all(5)
    first = len(graphs)
    check_all(11)
    assert len(FUNCTIONS) <= first == len(graphs) <= len(FUNCTIONS) + 3  # two rotations, and two gates each way
    assert not any(function.failed for function in FUNCTIONS)


def test_a_compiler_that_fails_costs_only_speed_and_the_user_is_told(compile_with, monkeypatch, caplog):
    def backend(graph, inputs):
        raise OSError("ptxas is missing")

    told = []
    monkeypatch.setattr(notices, "_listeners", [told.append])
    compile_with(backend)
    assert_same(pointwise.SwiGLU(), gated, (5, 1, 12))
    assert kernels.swiglu.failed and "ptxas is missing" in caplog.text
    assert "could not be compiled" in told[0]
