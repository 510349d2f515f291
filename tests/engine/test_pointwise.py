"""The hand-written backward passes against autograd, as they are and through the compiler's front end."""

import types

import pytest
import torch
import torch.nn.functional as F

from suite.device import compiled, kernels
from suite.engine import pointwise, vocabulary

ALONE = types.SimpleNamespace(size=lambda: 1)
FUNCTIONS = [f for module in (pointwise, vocabulary) for f in vars(module).values() if isinstance(f, compiled.compiled)]


@pytest.fixture
def compile_with(monkeypatch):
    def start(backend):
        monkeypatch.setattr(compiled, "has_fast_kernels", lambda _: True)
        monkeypatch.setattr(compiled.simulation, "compiler", lambda f: torch.compile(f, dynamic=True, backend=backend))
        for function in FUNCTIONS:
            monkeypatch.setattr(function, "failed", False)

    with torch.compiler.set_stance("default"):
        yield start
    torch.compiler.reset()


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
        lambda x, weight: pointwise._Norm.apply(x, weight, 1e-2),
        lambda x, weight: F.rms_norm(x, (8,), weight, 1e-2),
        (tokens, 3, 8),
        (8,),
    )
    assert_same(pointwise.SwiGLU(), kernels.swiglu, (tokens, 1, 12))
    rotary = kernels.Rotary(torch.rand(4), torch.arange(tokens), torch.float32)
    assert_same(lambda x: pointwise.rotate(x, rotary), rotary, (tokens, 3, 8))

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
    assert len(FUNCTIONS) <= first == len(graphs) <= len(FUNCTIONS) + 1  # rotation has two directions
    assert not any(function.failed for function in FUNCTIONS)


def test_a_compiler_that_fails_costs_only_speed(compile_with, caplog):
    def backend(graph, inputs):
        raise OSError("Python.h: No such file or directory")

    compile_with(backend)
    assert_same(pointwise.SwiGLU(), kernels.swiglu, (5, 1, 12))
    assert pointwise._gate.failed and "could not be compiled" in caplog.text


def test_a_product_is_added_in_float32_whether_or_not_the_kernel_can(monkeypatch):
    """torch has no CPU kernel that widens, so this is the case of a GPU that refuses."""
    monkeypatch.setattr(kernels, "has_fast_kernels", lambda _: True)
    total, a = torch.full((2, 2), 1000.25), torch.ones(2, 8, dtype=torch.bfloat16)
    kernels.add_product(total, a, a.T)
    assert total.tolist() == [[1008.25] * 2] * 2
