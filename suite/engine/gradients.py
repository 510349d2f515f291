"""Weight gradients that go straight into DDP's float32 buffers.

Left to autograd, each microbatch would write a gradient as large as the weight, and DDP would then add it.
"""

from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from megatron.core import parallel_state as mpu
from megatron.core import tensor_parallel
from torch import Tensor, nn

from suite.device import kernels
from suite.engine.experts import Experts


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
        optional = {chunk.embedding.word_embeddings.weight} if chunk.pre_process else set()
        optional |= {chunk.output_layer.weight} if chunk.post_process else set()
        for module in chunk.modules():
            if isinstance(module, Experts):
                optional.update(module.parameters())
        if chunk.hosted:
            chunk.decoder.use_product(_linear)
            optional.update(chunk.decoder.parameters())
            chunk.decoder.allow_overlap(ddp)
        for node in ddp.grad_accs:
            if node.variable in optional:
                _allow_no_gradient(node, node.variable)


def sum_partial_gradients(wrapped: Sequence[Any]) -> None:
    """Once per step, for the weights that all tensor-parallel ranks hold, and apply to different inputs."""
    gradients = [
        parameter.main_grad
        for ddp in wrapped
        for parameter in ddp.parameters()
        if parameter.requires_grad and getattr(parameter, "partial_gradient", False)
    ]
    if gradients:
        flat = torch.cat([gradient.flatten() for gradient in gradients])
        dist.all_reduce(flat, group=mpu.get_tensor_model_parallel_group())
        for gradient, total in zip(gradients, flat.split([each.numel() for each in gradients]), strict=True):
            gradient.copy_(total.view_as(gradient))


def _allow_no_gradient(node: Any, weight: Any) -> None:
    """When it overlaps its reductions, DDP insists on a gradient, though it can be told not to add it."""

    def stand_in(gradients: tuple[Tensor | None]) -> None:
        weight.grad_added_to_main_grad = gradients[0] is None
        if gradients[0] is None:
            weight.grad = weight.new_empty(()).expand(weight.shape)  # it is never read, so no kernel need fill it

    weight.zero_out_wgrad = False  # with it, DDP adds a tied weight's gradient whatever it is told
    node.register_prehook(stand_in)


def _linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    return _Product.apply(x.reshape(-1, x.size(-1)), weight, bias).view(*x.shape[:-1], len(weight))


class _Product(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(x)
        ctx.weight = weight
        return F.linear(x, weight, bias)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, Tensor | None]:
        kernels.add_product(ctx.weight.main_grad, gradient.T, *ctx.saved_tensors)
        return gradient @ ctx.weight, None, gradient.sum(0) if ctx.needs_input_grad[2] else None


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
