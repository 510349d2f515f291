"""The experts and routers of transformers' layers in the engine: a rank's share of them, replay and balancing."""

import functools
from typing import Any

import torch
from megatron.core import parallel_state as mpu
from torch import Tensor, nn

from suite.engine.experts import balance_gradient
from suite.engine.row import PackedRow, share
from suite.hosted.expert_block import is_experts
from suite.hosted.router_block import Routing
from suite.hosted.stored_names import TensorShare
from suite.models.traced import TracedArchitecture


def split_experts(stage: nn.Module) -> None:
    """Keep this rank's experts of a stage on meta. An expert is never split between ranks."""
    group = mpu.get_expert_model_parallel_group()
    module: Any
    for module in filter(is_experts, stage.modules()):
        count = len(module.down_proj)
        own = module.own_experts = share(count, group)
        module.expert_group = group if group.size() > 1 else None
        for holder in module.modules():
            for name, whole in list(holder.named_parameters(recurse=False)):
                if whole.dim() > 1 and len(whole) == count:  # a norm after the experts may be common to them all
                    part: Any = nn.Parameter(whole.new_empty(len(own), *whole.shape[1:]), whole.requires_grad)
                    part.share = TensorShare(0, [own])
                    part.allreduce = False  # Megatron's mark for the experts' own data-parallel group
                    setattr(holder, name, part)


def routing_of(row: PackedRow, model: TracedArchitecture) -> Routing:
    routing = Routing(model.float32_router, replayed=row.experts if model.routers.top_k else None)
    if row.balance_weight:
        routing.balance = functools.partial(_balance, row)
    return routing


def _balance(row: PackedRow, layer: int, logits: Tensor, chosen: Tensor) -> None:
    """Add the load-balancing loss's gradient to that of the logits, whose softmax some routers never form."""
    if not logits.requires_grad or layer in row.balance_losses:  # a recomputed layer's graph is not differentiated
        return
    probabilities = logits.detach().flatten(0, -2).softmax(-1, dtype=torch.float32)
    routed = torch.zeros_like(probabilities, dtype=torch.bool).scatter_(1, chosen, True)
    weighted = probabilities * balance_gradient(row, layer, probabilities, routed, chosen.size(1))
    gradient = (weighted - probabilities * weighted.sum(-1, keepdim=True)).to(logits.dtype).view(logits.shape)
    logits.register_hook(lambda incoming: incoming + gradient)
