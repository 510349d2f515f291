"""The router and the experts inside Megatron's MoE layer, which moves tokens between ranks."""

from typing import Any

import torch
import torch.distributed as dist
from megatron.core import parallel_state as mpu
from torch import Tensor, nn

from suite.device import kernels
from suite.engine.pointwise import SwiGLU
from suite.engine.row import PackedRow
from suite.models.architecture import Architecture


def _parameter(config: Any, *shape: int) -> Any:
    return nn.Parameter(torch.empty(shape, dtype=config.params_dtype, device=torch.cuda.current_device()))


class Router(nn.Module):
    """Top-k routing that can replay given choices, with the load-balancing loss of Switch Transformers."""

    row: PackedRow  # set before each call of its layer

    def __init__(self, model: Architecture, config: Any, **_: Any) -> None:
        super().__init__()
        self.model = model
        self.weight = _parameter(config, model.experts, model.hidden)
        self.weight.sequence_parallel = config.sequence_parallel

    def set_layer_number(self, number: int) -> None:
        self.layer = number - 1

    def forward(self, hidden: Tensor, *_: Any, **__: Any) -> tuple[Tensor, Tensor]:
        """For each token and expert: its weight, and whether it was chosen."""
        row = self.row
        probabilities = kernels.router_probabilities(hidden.flatten(0, 1), self.weight, self.model)
        replayed = None if row.experts is None else row.experts[:, self.layer].long()
        chosen, weights = kernels.choose_experts(probabilities, self.model, replayed)
        routed = torch.zeros_like(probabilities, dtype=torch.bool).scatter_(1, chosen, True)
        if row.balance_weight and probabilities.requires_grad:
            gradient = balance_gradient(row, self.layer, probabilities, routed, self.model.top_k)
            probabilities.register_hook(lambda incoming: incoming + gradient)
        return torch.zeros_like(probabilities).scatter(1, chosen, weights).to(hidden.dtype), routed


def balance_gradient(row: PackedRow, layer: int, probabilities: Tensor, routed: Tensor, top_k: int) -> Tensor:
    """Note the layer's load-balancing loss in the row, and return its gradient with respect to the probabilities.

    The loss is experts x sum(share of choices x mean probability). It is linear, so its gradient is known.
    """
    counts = routed[: row.local_real_tokens].sum(0, dtype=torch.float32)
    dist.all_reduce(counts, group=mpu.get_tensor_and_context_parallel_group())
    gradient = torch.zeros_like(probabilities)
    scale = row.balance_weight * len(counts) / (top_k * max(row.real_tokens, 1))
    gradient[: row.local_real_tokens] = counts * scale
    row.balance_losses[layer] = (probabilities.detach() * gradient).sum()
    return gradient


class Experts(nn.Module):
    """This rank's experts, stacked for one grouped matrix product. An expert is never split between ranks."""

    def __init__(self, count: int, config: Any, pg_collection: Any, **_: Any) -> None:
        super().__init__()
        self.numbers = range(pg_collection.ep.rank() * count, (pg_collection.ep.rank() + 1) * count)
        self.gate_up = _parameter(config, count, 2 * config.moe_ffn_hidden_size, config.hidden_size)
        self.down = _parameter(config, count, config.hidden_size, config.moe_ffn_hidden_size)
        self.activation = SwiGLU()
        for weight in (self.gate_up, self.down):
            weight.allreduce = False  # Megatron's mark for the experts' own data-parallel group

    def forward(self, hidden: Tensor, tokens_per_expert: Tensor, weights: Tensor) -> tuple[Tensor, None]:
        counts = tokens_per_expert.tolist()  # the dispatcher has already moved them to the host
        inner = self.activation(kernels.expert_linear(hidden, self.gate_up, counts))
        return kernels.expert_linear(inner * weights[:, None], self.down, counts), None
