"""Weight gradients that go straight into DDP's float32 buffers.

Left to autograd, each microbatch would write a gradient as large as the weight, and DDP would then add it.
"""

from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any

import torch
import torch.nn.functional as F
from megatron.core import tensor_parallel
from torch import Tensor, nn

from suite.device import kernels


def accumulate_in_place(wrapped: Sequence[Any]) -> None:
    """Set up chunks that are wrapped in DDP."""
    # Megatron's linear layers can do it, but they ask for this one function of Apex.
    tensor_parallel.layers.fused_weight_gradient_mlp_cuda = SimpleNamespace(
        wgrad_gemm_accum_fp32=lambda inputs, gradient, total: kernels.add_product(total, gradient.T, inputs)
    )
    for ddp in wrapped:
        for module in ddp.modules():
            if isinstance(module, tensor_parallel.ColumnParallelLinear | tensor_parallel.RowParallelLinear):
                module.gradient_accumulation_fusion = True
        chunk = ddp.module
        tables = {chunk.embedding.word_embeddings.weight} if chunk.pre_process else set()
        tables |= {chunk.output_layer.weight} if chunk.post_process else set()
        for node in ddp.grad_accs:
            if node.variable in tables:
                _allow_no_gradient(node, node.variable)


def _allow_no_gradient(node: Any, weight: Any) -> None:
    """When it overlaps its reductions, DDP insists on a gradient, though it can be told not to add it."""

    def stand_in(gradients: tuple[Tensor | None]) -> None:
        weight.grad_added_to_main_grad = gradients[0] is None
        if gradients[0] is None:
            weight.grad = weight.new_zeros(()).expand(weight.shape)

    weight.zero_out_wgrad = False  # with it, DDP adds a tied weight's gradient whatever it is told
    node.register_prehook(stand_in)


class Lookup(nn.Module):
    """It stands in for Megatron's vocabulary-parallel embedding. Backward touches only the rows that were read."""

    def __init__(self, original: Any) -> None:
        super().__init__()
        self.weight, self.tp, self.scatters = original.weight, original.tp_group, original.reduce_scatter_embeddings

    def forward(self, tokens: Tensor) -> Tensor:
        if self.tp.size() == 1:
            return _Rows.apply(self.weight, tokens)
        own = tokens - self.tp.rank() * len(self.weight)
        rows = own.clamp(0, len(self.weight) - 1)
        found = _Rows.apply(self.weight, rows).masked_fill((own != rows)[..., None], 0)
        if self.scatters:
            return tensor_parallel.reduce_scatter_to_sequence_parallel_region(found.transpose(0, 1), self.tp)
        return tensor_parallel.reduce_from_tensor_model_parallel_region(found, self.tp)


class _Rows(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, weight: Tensor, rows: Tensor) -> Tensor:
        ctx.weight, ctx.rows = weight, rows
        return F.embedding(rows, weight)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[None, None]:
        ctx.weight.main_grad.index_add_(0, ctx.rows.flatten(), gradient.flatten(0, 1).float())
        return None, None
