"""Self-attention over a packed row with shared prefixes, under tensor and context parallelism."""

from typing import Any

import torch
from megatron.core import tensor_parallel
from megatron.core.tensor_parallel.mappings import all_gather_last_dim_from_tensor_parallel_region
from torch import Tensor, nn

from suite.device import kernels
from suite.engine.pointwise import RMSNorm, rotate
from suite.engine.row import PackedRow
from suite.models.architecture import Architecture


class Attention(nn.Module):
    """It replaces Megatron's, which needs Transformer Engine for packing and cannot share a prefix.

    `linear_qkv` holds this rank's rows of q, then k, then v, so each is a plain slice of Hugging Face's weight.
    """

    def __init__(self, config: Any, layer_number: int, pg_collection: Any, model: Architecture, **_: Any) -> None:
        super().__init__()
        self.tp, self.cp = pg_collection.tp, pg_collection.cp
        self.head_dim, self.kv_heads = model.head_dim, model.kv_heads
        self.window = model.windows[layer_number - 1]
        self.keeps_copies = config.recompute_granularity != "selective"
        queries, keys = model.heads * model.head_dim, model.kv_heads * model.head_dim
        self.widths = [width // self.tp.size() for width in (queries, keys, keys)]
        common = {"config": config, "init_method": config.init_method, "tp_group": self.tp}
        self.linear_qkv = tensor_parallel.ColumnParallelLinear(
            model.hidden, queries + 2 * keys, bias=model.qkv_bias, **common
        )
        self.linear_proj = tensor_parallel.RowParallelLinear(
            queries, model.hidden, bias=False, input_is_parallel=True, skip_bias_add=True, **common
        )
        # finalize_model_grads sums gradients over the tensor-parallel ranks for these two names.
        self.q_layernorm = RMSNorm(config, model.head_dim, model.norm_eps) if model.qk_norm else None
        self.k_layernorm = RMSNorm(config, model.head_dim, model.norm_eps) if model.qk_norm else None

    def forward(self, hidden_states: Tensor, *, packed_seq_params: PackedRow, **_: Any) -> tuple[Tensor, None]:
        row = packed_seq_params
        q, k, v = self.linear_qkv(hidden_states)[0].squeeze(1).split(self.widths, dim=-1)
        q, k = q.unflatten(1, (-1, self.head_dim)), self._whole_heads(k)
        if self.q_layernorm and self.k_layernorm:
            q, k = self.q_layernorm(q, row.rotary), self.k_layernorm(k, row.rotary)
        else:
            q, k = rotate(q, row.rotary), rotate(k, row.rotary)
        out = self._attend(row, q, k, self._whole_heads(v).contiguous())  # a view would keep q and k as they were
        return self.linear_proj(out.flatten(1).unsqueeze(1))

    def _whole_heads(self, x: Tensor) -> Tensor:
        """With more ranks than key-value heads, each rank projects part of a head and needs all of it."""
        if self.kv_heads >= self.tp.size():
            return x.unflatten(1, (-1, self.head_dim))
        gathered = all_gather_last_dim_from_tensor_parallel_region(x.contiguous(), self.tp)
        heads = gathered.unflatten(1, (-1, self.head_dim))
        return heads.narrow(1, self.tp.rank() * self.kv_heads // self.tp.size(), 1)

    def _attend(self, row: PackedRow, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        ranks = self.cp.size()
        if ranks == 1:
            return kernels.attention(q, k, v, row.segments, self.window, self.keeps_copies)
        if k.size(1) % ranks:
            k, v = (x.repeat_interleave(q.size(1) // x.size(1), dim=1) for x in (k, v))
        # From a stretch of the tokens with all heads, to all tokens with some heads, and back.
        q, k, v = (tensor_parallel.all_to_all(self.cp, torch.cat(x.chunk(ranks, dim=1))) for x in (q, k, v))
        out = kernels.attention(q, k, v, row.segments, self.window, self.keeps_copies)
        return torch.cat(tensor_parallel.all_to_all(self.cp, out).chunk(ranks), dim=1)
