"""The decoder for inference on one device. The policy's weights come from the trainer, never from disk."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from suite.device import decoding, kernels
from suite.device.device import Device, has_fast_kernels
from suite.models.architecture import EMBEDDING, FINAL_NORM, LM_HEAD, Architecture
from suite.rollout.kv_cache import Cache
from suite.rollout.prompts import Prompts
from suite.weights.adapters import Adapters, adapter_names
from suite.weights.pieces import Piece, Pieces, matrix_shape

# From a layer's number and its q, k and v as [tokens, heads, dim], to what the queries read.
Attend = Callable[[int, Tensor, Tensor, Tensor], Tensor]

_TILE, _FEW = 16, range(9, 65)  # few rows are filled up to whole tiles of a matrix product


def _product(x: Tensor, weight: Tensor) -> Tensor:
    """With few rows the weight goes first, so that the work is split along its long side and it is read once.

    cuBLAS chooses such a split by itself, and the compiled kernels would have to copy a transposed result.
    """
    weight_first = len(x) in _FEW and not len(x) % _TILE and not has_fast_kernels(x)
    return (weight @ x.T).T if weight_first else F.linear(x, weight)


def _by_expert(ends: Tensor, gate_up: Tensor) -> Callable[[Tensor, Tensor], Tensor]:
    """Multiplies tokens, sorted by expert, by their experts' weights. On a GPU the host need not know who has which."""
    aligned = not (gate_up.size(1) % 16 or gate_up.size(2) % 8)  # the kernel needs rows of 16-byte multiples
    if has_fast_kernels(gate_up) and aligned:
        return lambda x, weights: F.grouped_mm(x, weights.mT, offs=ends)
    counts = np.diff(ends.tolist(), prepend=0).tolist()
    return lambda x, weights: kernels.plain_linear(x, weights, counts)


@dataclass(frozen=True)
class _Linear:
    weight: Tensor
    bias: Tensor | None
    adapters: list[tuple[slice, Tensor, Tensor]]  # outputs, A, B. Merging in 16 bits would round updates away.
    scale: float

    def __call__(self, x: Tensor) -> Tensor:
        out = _product(x, self.weight) if self.bias is None else F.linear(x, self.weight, self.bias)
        for outputs, down, up in self.adapters:
            out[:, outputs] += F.linear(F.linear(x, down) * self.scale, up)
        return out


@dataclass(frozen=True)
class _Layer:
    attention_norm: Tensor
    qkv: _Linear
    qk_norms: list[Tensor]
    out: _Linear
    mlp_norm: Tensor
    dense: list[_Linear]  # gate and up, down
    sparse: list[Tensor]  # router, every expert's gate and up, every expert's down


class Network:
    encoder = None  # of images

    def __init__(
        self,
        model: Architecture,
        adapters: Adapters | None,
        dtype: torch.dtype,
        device: Device,
        vocab: int | None = None,
        lender: Pieces | None = None,
    ) -> None:
        """Only the first `vocab` tokens can be sampled. With a `lender`, its weights are used where they lie."""
        self.model, self.dtype, self.device = model, dtype, device
        self.reports_experts = model.experts > 0
        self.shapes = model.shapes() | (adapters.shapes() if adapters else {})
        self._scale = adapters.scale if adapters else 0.0
        self._lender = lender
        self._pieces: list[Piece] = []
        self._frequencies = torch.tensor(model.rope_frequencies, device=device.handle)
        self._embedding = self._stack([EMBEDDING])
        self._layers = [self._layer(number) for number in range(model.layers)]
        self._final_norm = self._stack([FINAL_NORM])
        self._head = (self._embedding if model.tied else self._stack([LM_HEAD]))[:vocab]
        self.pieces = Pieces(self._pieces)

    def prefill(self, cache: Cache, prompts: Prompts) -> tuple[Tensor, Tensor | None]:
        """Give each completion a row of the cache. Return the hidden states at `reads`, and all tokens' experts."""
        put = self.device.put
        segments = prompts.segments(self.device)
        store = prompts.claim(cache)

        def attend(layer: int, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
            k, v = prompts.with_histories(layer, k, v)
            store(layer, k, v)
            return kernels.attention(q, k, v, segments, self.model.windows[layer])

        return self.hidden(put(prompts.batch.tokens), put(prompts.positions), attend, put(prompts.reads))

    def decode(self, cache: Cache, tokens: Tensor) -> tuple[Tensor, Tensor | None]:
        """One more token of each row of the cache."""
        return self.hidden(tokens, cache.advance(), cache.attend)

    def hidden(
        self, tokens: Tensor, positions: Tensor, attend: Attend, reads: Tensor | None = None
    ) -> tuple[Tensor, Tensor | None]:
        """The last hidden states, at `reads` or everywhere, and each token's experts as [tokens, layers, top_k]."""
        rows = len(tokens)
        routing = []
        spare = -rows % _TILE if rows in _FEW and not has_fast_kernels(self._embedding) else 0
        if spare:
            tokens, positions = F.pad(tokens, (0, spare)), F.pad(positions, (0, spare))
        rotary = kernels.Rotary(self._frequencies, positions, self.dtype)
        x = F.embedding(tokens, self._embedding)
        update, eps = torch.zeros_like(x), self.model.norm_eps
        for number, layer in enumerate(self._layers):
            x, normed = decoding.add_and_normalize(x, update, layer.attention_norm, eps)
            read = attend(number, *self._qkv(normed, layer, rotary, rows)).flatten(1)
            read = F.pad(read, (0, 0, 0, spare)) if spare else read
            if reads is not None and layer is self._layers[-1] and layer.dense:  # nothing else reads the others
                x, read, reads = x[reads], read[reads], None
            x, normed = decoding.add_and_normalize(x, layer.out(read), layer.mlp_norm, eps)
            if layer.dense:
                gate_up, down = layer.dense
                update = down(kernels.swiglu(gate_up(normed)))
            else:
                update, chosen = self._mix_experts(normed, *layer.sparse)
                routing.append(chosen)
        x += update
        experts = torch.stack(routing, dim=1)[:rows].to(torch.int16) if routing else None
        return x[:rows] if reads is None else x[reads], experts

    def logits(self, hidden: Tensor) -> Tensor:
        normed = F.rms_norm(hidden, self._final_norm.shape, self._final_norm, self.model.norm_eps)
        return _product(normed, self._head).contiguous().float()

    def _qkv(self, x: Tensor, layer: _Layer, rotary: kernels.Rotary, rows: int) -> tuple[Tensor, Tensor, Tensor]:
        model, widths = self.model, [self.model.heads, self.model.kv_heads]
        heads = layer.qkv(x).unflatten(1, (-1, model.head_dim))
        qk, v = heads.split([model.heads + model.kv_heads, model.kv_heads], dim=1)
        if layer.qk_norms:
            q_weight, k_weight = layer.qk_norms
            tables = rotary.cos, rotary.sin
            qk = decoding.normalize_and_rotate_heads(qk, q_weight, k_weight, model.heads, model.norm_eps, *tables)
        else:
            qk = kernels.rotated(qk, rotary.cos, rotary.sin, 1)
        q, k = qk.split(widths, dim=1)
        return q[:rows], k[:rows], v[:rows]

    def _mix_experts(self, x: Tensor, router: Tensor, gate_up: Tensor, down: Tensor) -> tuple[Tensor, Tensor]:
        chosen, weights = kernels.choose_experts(kernels.router_probabilities(x, router, self.model), self.model)
        experts, order = chosen.flatten().sort(stable=True)
        ends = torch.searchsorted(experts, torch.arange(len(router), device=x.device), right=True, out_int32=True)
        linear = _by_expert(ends, gate_up)
        inner = kernels.swiglu(linear(x[order // self.model.top_k], gate_up))
        out = linear(inner * weights.flatten()[order, None].to(x.dtype), down)
        return out[order.argsort()].unflatten(0, chosen.shape).sum(1), chosen

    def _layer(self, number: int) -> _Layer:
        model, prefix = self.model, f"model.layers.{number}"
        dense, sparse = [], []
        if model.experts:
            names = [model.expert_names(number, expert) for expert in range(model.experts)]
            stacks = [name for three in names for name in three[:2]], [three[2] for three in names]
            sparse = [self._stack([model.router_name(number)])]
            sparse += [self._stack(stack).unflatten(0, (model.experts, -1)) for stack in stacks]
        else:
            dense = [self._linear(f"{prefix}.mlp", "gate", "up"), self._linear(f"{prefix}.mlp", "down")]
        return _Layer(
            attention_norm=self._stack([f"{prefix}.input_layernorm.weight"]),
            qkv=self._linear(f"{prefix}.self_attn", "q", "k", "v"),
            qk_norms=[self._stack([f"{prefix}.self_attn.{x}_norm.weight"]) for x in "qk" if model.qk_norm],
            out=self._linear(f"{prefix}.self_attn", "o"),
            mlp_norm=self._stack([f"{prefix}.post_attention_layernorm.weight"]),
            dense=dense,
            sparse=sparse,
        )

    def _linear(self, block: str, *projections: str) -> _Linear:
        modules = [f"{block}.{projection}_proj" for projection in projections]
        adapters, stop = [], 0
        for module in modules:
            start, stop = stop, stop + self.shapes[f"{module}.weight"][0]
            down, up = adapter_names(module)
            if down in self.shapes:
                adapters.append((slice(start, stop), self._stack([down]), self._stack([up])))
        biased = f"{modules[0]}.bias" in self.shapes
        bias = self._stack([f"{module}.bias" for module in modules]) if biased else None
        return _Linear(self._stack([f"{module}.weight" for module in modules]), bias, adapters, self._scale)

    def _stack(self, names: Sequence[str]) -> Tensor:
        """One tensor for these weights, row after row."""
        shape = sum(self.shapes[name][0] for name in names), *self.shapes[names[0]][1:]
        if self._lender:
            tensor = self._lender.view(names).view(shape)
        else:
            tensor = torch.empty(shape, dtype=self.dtype, device=self.device.handle)
        start = 0
        for name in names:
            rows, columns = matrix_shape(self.shapes[name])
            self._pieces.append(Piece(name, range(rows), range(columns), tensor, start))
            start += rows * columns
        return tensor
