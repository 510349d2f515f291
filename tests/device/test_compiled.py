import pytest
import torch

from suite.device.compiled import compiled
from tests.support import gpu_branches


def random(*shape):
    return torch.randn(shape).bfloat16()


# Each gives [tokens, ..., 8], as some caller does.
LAYOUTS = {
    "contiguous": lambda tokens: random(tokens, 3, 8),
    "a slice of wider rows": lambda tokens: random(tokens, 3, 24)[..., 8:16],
    "a slice of a transposed batch of one": lambda tokens: random(1, tokens, 16).transpose(0, 1)[..., :8],
    "the last tokens of columns": lambda tokens: random(8, tokens + 3).T[3:],
}


@pytest.mark.slow
@pytest.mark.parametrize("layout", LAYOUTS)
def test_one_kernel_serves_all_lengths_and_knows_every_width_and_stride(layout):
    compilations = []

    def backend(graph, inputs):
        examples = [node.meta["example_value"] for node in graph.graph.find_nodes(op="placeholder")]
        compilations.append([x for x in examples if torch.is_tensor(x)])
        return graph

    @compiled
    def scaled(x, weight, more):
        return x * weight + more[0].sum()

    with gpu_branches.simulated(backend=backend):
        for tokens in (8, 5, 24, 3):  # the first equals a width
            x, weight, more = LAYOUTS[layout](tokens), torch.randn(8), (torch.randn(tokens),)
            assert torch.equal(scaled(x, weight, more), scaled.plain(x, weight, more))
    torch.compiler.reset()
    (tensors,) = compilations
    for x in tensors:
        assert not any(map(_varies, (*x.shape[1:], *x.stride())))


def _varies(size):
    return isinstance(size, torch.SymInt) and not size.node.expr.is_number
