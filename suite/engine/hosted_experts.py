"""The experts and routers of transformers' layers in the engine: a rank's share of them, replay and balancing."""

import functools
from typing import Any

from megatron.core import parallel_state as mpu
from torch import nn

from suite.engine.experts import balance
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
        routing.balance = functools.partial(balance, row)
    return routing
