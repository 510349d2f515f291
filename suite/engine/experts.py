"""The mixture of experts of the hand-written layers: a router, and this rank's experts."""

from typing import Any

import torch
import torch.distributed as dist
from megatron.core import parallel_state as mpu
from torch import Tensor, nn

from suite.device import expert_gates, kernels
from suite.device.dispatch import dispatch_for
from suite.device.expert_rows import ExpertRows
from suite.engine.row import PackedRow, share
from suite.models.architecture import Architecture


def _parameter(config: Any, *shape: int) -> Any:
    return nn.Parameter(torch.empty(shape, dtype=config.params_dtype, device=torch.cuda.current_device()))


class Mixture(nn.Module):
    """It takes the place of a Megatron layer's MLP."""

    row: PackedRow  # set before each call of its layer

    def __init__(self, model: Architecture, config: Any, layer: int) -> None:
        super().__init__()
        self.router = Router(model, config, layer)
        self.experts = Experts(model, config)

    def forward(self, hidden: Tensor, **_: Any) -> tuple[Tensor, None]:
        x = hidden.flatten(0, 1)
        chosen, weights = self.router(x, self.row)
        return self.experts(x, chosen, weights).view_as(hidden), None


class Router(nn.Module):
    """Top-k routing that can replay given choices, with the load-balancing loss of Switch Transformers."""

    def __init__(self, model: Architecture, config: Any, layer: int) -> None:
        super().__init__()
        self.model, self.layer = model, layer
        self.weight = _parameter(config, model.experts, model.hidden)
        self.weight.sequence_parallel = config.sequence_parallel

    def forward(self, x: Tensor, row: PackedRow) -> tuple[Tensor, Tensor]:
        """Each token's experts and their float32 weights, both [tokens, top_k]."""
        logits = kernels.router_logits(x, self.weight, self.model)
        if row.experts is None:
            chosen = logits.detach().topk(self.model.top_k, dim=-1).indices
        else:
            chosen = row.experts[:, self.layer].long()
        if row.balance_weight:
            balance(row, self.layer, logits, chosen)
        if self.model.normalize_top_k:
            return chosen, logits.float().gather(1, chosen).softmax(-1)
        return chosen, logits.softmax(-1, dtype=torch.float32).gather(1, chosen)


def balance(row: PackedRow, layer: int, logits: Tensor, chosen: Tensor) -> None:
    """Note the layer's load-balancing loss in the row, and add its gradient to that of the logits.

    The loss is experts x sum(share of choices x mean probability). It is linear, so its gradient is known.
    """
    if not logits.requires_grad or layer in row.balance_losses:  # a hosted layer's second graph is not differentiated
        return
    probabilities = logits.detach().flatten(0, -2).softmax(-1, dtype=torch.float32)
    routed = torch.zeros_like(probabilities, dtype=torch.bool).scatter_(1, chosen, True)
    counts = routed[: row.local_real_tokens].sum(0, dtype=torch.float32)
    dist.all_reduce(counts, group=mpu.get_tensor_and_context_parallel_group())
    scale = row.balance_weight * len(counts) / (chosen.size(1) * max(row.real_tokens, 1))
    terms = probabilities * (counts * scale)
    terms[row.local_real_tokens :] = 0
    row.balance_losses[layer] = terms.sum()
    gradient = (terms - probabilities * terms.sum(-1, keepdim=True)).to(logits.dtype).view(logits.shape)
    logits.register_hook(lambda incoming: incoming + gradient)


class Experts(nn.Module):
    """This rank's experts, stacked for one grouped matrix product. An expert is never split between ranks."""

    def __init__(self, model: Architecture, config: Any) -> None:
        super().__init__()
        self.group = mpu.get_expert_model_parallel_group()
        self.numbers = share(model.experts, self.group)
        self.gate_up = _parameter(config, len(self.numbers), 2 * model.ffn, model.hidden)
        self.down = _parameter(config, len(self.numbers), model.hidden, model.ffn)
        for weight in (self.gate_up, self.down):
            weight.allreduce = False  # Megatron's mark for the experts' own data-parallel group

    def forward(self, x: Tensor, chosen: Tensor, weights: Tensor) -> Tensor:
        dispatch = dispatch_for(chosen, len(self.numbers), self.group)
        return dispatch.combine(_Mlps.apply(*dispatch.send(x, weights), self.gate_up, self.down, dispatch.rows))


class _Mlps(torch.autograd.Function):
    """Each row through its expert, times its weight. The matrices' gradients go straight into DDP's buffers."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weights: Tensor, gate_up: Tensor, down: Tensor, rows: ExpertRows) -> Tensor:
        projected = rows.linear(x, gate_up)
        ctx.save_for_backward(x if gate_up.requires_grad else None, projected, weights)
        ctx.matrices, ctx.rows = (gate_up, down), rows
        return rows.linear(expert_gates.weighted_swiglu(projected, weights), down)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        x, projected, weights = ctx.saved_tensors
        gate_up, down = ctx.matrices
        rows: ExpertRows = ctx.rows
        of_inner = rows.linear(gradient, down.mT)
        of_projected, of_weights, inner = expert_gates.weighted_swiglu_again(of_inner, projected, weights)
        if down.requires_grad:
            rows.add_weight_gradients(down.main_grad, gradient, inner)
        del of_inner, inner
        if gate_up.requires_grad:
            rows.add_weight_gradients(gate_up.main_grad, of_projected, x)
        return rows.linear(of_projected, gate_up.mT), of_weights, None, None, None
