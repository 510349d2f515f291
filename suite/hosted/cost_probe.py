"""Finding what each layer computes and holds, by running one layer of each kind forward and backward on meta."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from suite.batch.groups import Branch, Group
from suite.batch.microbatch import lay_out
from suite.device.device import Device
from suite.hosted.build import decoder_layers, meta_model
from suite.hosted.context import AttentionSpec
from suite.hosted.expert_block import is_experts
from suite.hosted.live_bytes import BETWEEN, SPLIT, LiveBytes
from suite.hosted.packed import PackedContext
from suite.hosted.shares import blocks_of
from suite.hosted.stage import Stage
from suite.hosted.stand_ins import hidden_states_of, with_hidden_states
from suite.hosted.stated_sizes import stated_heads
from suite.models.cache_shape import CachedLayer
from suite.models.layer_costs import LayerMemory, LayerWork, ScanShape, TokenBytes
from suite.models.verdict import Verdict

_META = torch.device("meta")
_TOKENS = 504  # no model's width, so that a tensor's shape shows whether it is quadratic
_FLA_CHUNK = 64
_NUMBERS = ("layer_idx", "layer_number")


def layer_costs(config: Any, verdict: Verdict, top_k: int) -> tuple[list[LayerWork], list[LayerMemory]]:
    model = meta_model(config, torch.bfloat16)
    text, layers = model.config.get_text_config(), list(decoder_layers(model))
    kinds = getattr(text, "layer_types", None) or ()
    probe = _Probe({layer: _kind(layer, kinds[number : number + 1]) for number, layer in enumerate(layers)})
    products = [_products(layer, top_k) for layer in layers]
    weights = [_weights(layer) for layer in layers]
    roughly = [_roughly(layer, model.get_output_embeddings().in_features, top_k) for layer in layers]
    probe.run(Stage(model, range(len(layers)), _META, verdict))

    work, memory = [], []
    for number, layer in enumerate(layers):
        seen = probe.found.get(probe.kinds[layer])
        blocks = seen.blocks if seen and verdict.packed else _configured_attention(layer, text)
        attention = tuple(block for block in blocks if isinstance(block, CachedLayer))
        scans = tuple(block for block in blocks if isinstance(block, ScanShape))
        work.append(LayerWork(products[number], attention, scans))
        memory.append(LayerMemory(*weights[number], **seen.activations if seen else roughly[number]))
    return work, memory


def _kind(layer: nn.Module, layer_type: Any) -> str:
    """Layers with the same shapes and settings cost the same."""
    settings = [
        (name, value)
        for module in layer.modules()
        for name, value in vars(module).items()
        if isinstance(value, int | str) and name not in _NUMBERS
    ]
    return repr((layer_type, settings, [(name, weight.shape) for name, weight in layer.named_parameters()]))


def _products(layer: nn.Module, top_k: int) -> int:
    total = 0
    for name, weight in layer.named_parameters():
        if "experts" in name and weight.dim() == 3:
            total += top_k * weight[0].numel()
        elif weight.dim() > 1 and not name.endswith("bias"):
            total += weight.numel()
    return total


def _weights(layer: nn.Module) -> tuple[int, int, int]:
    split = sum(block.module.get_parameter(name).numel() for block in blocks_of(layer) for name in block.split_names())
    experts = sum(weight.numel() for module in filter(is_experts, layer.modules()) for weight in module.parameters())
    return split, experts, sum(weight.numel() for weight in layer.state_dict().values()) - split - experts


def _configured_attention(layer: nn.Module, text: Any) -> list[Any]:
    """For a model whose attention is its own, and so cannot be watched."""
    if not any("Attention" in type(module).__name__ for module in layer.modules()):
        return []
    heads = stated_heads(text)
    return [CachedLayer(heads.queries, heads.keys, heads.dim, heads.dim)]


def _roughly(layer: nn.Module, hidden: int, top_k: int) -> dict[str, Any]:
    """Each matrix is taken to keep its input and its output twice over."""
    matrices = [weight for weight in layer.parameters() if weight.dim() > 1]
    values = sum(sum(weight.shape[-2:]) * (top_k if weight.dim() == 3 else 1) for weight in matrices)
    kept, passing = TokenBytes(between=4 * values), TokenBytes(between=2 * values)
    return {"stream": hidden, "kept": kept, "forward": passing, "backward": passing, "rough": True}


class _Seen:
    """Of one kind of layer."""

    result: Any
    activations: dict[str, Any]
    blocks: list[CachedLayer | ScanShape]


class _Probe:
    def __init__(self, kinds: dict[nn.Module, str]) -> None:
        self.kinds = kinds
        self.found: dict[str, _Seen] = {}
        self._live = LiveBytes(_TOKENS)
        self._context = _KernelContext()

    def run(self, stage: Stage) -> None:
        for layer in stage.own_layers:
            layer.forward = functools.partial(self._layer, layer, layer.forward)
        width = stage.model.get_input_embeddings().embedding_dim
        hidden = torch.empty(1, _TOKENS, width, dtype=torch.bfloat16, device=_META)
        try:
            with torch.no_grad(), self._live, self._live.fusing(), _FusedAttention():
                stage(self._context, hidden)
        except Exception:  # code that reads its tensors' values fails in all kinds of ways; its layers stay unseen
            return

    def _layer(self, layer: nn.Module, forward: Callable[..., Any], *args: Any, **keywords: Any) -> Any:
        if (kind := self.kinds[layer]) not in self.found:
            self._prepare(layer)
            self.found[kind] = self._measure(forward, args, keywords)
        return self.found[kind].result

    def _measure(self, forward: Callable[..., Any], args: tuple[Any, ...], keywords: dict[str, Any]) -> _Seen:
        live, seen = self._live, _Seen()
        hidden = hidden_states_of(args, keywords).detach().requires_grad_()
        with torch.enable_grad():
            tracked, tracked_keywords = with_hidden_states(hidden, args, keywords)
            live.start()
            output = _first(forward(*tracked, **tracked_keywords))
        kept = live.growth
        live.start()
        torch.autograd.grad(output, hidden, torch.empty_like(output))
        backward = live.peak
        live.region = BETWEEN

        seen.blocks = self._context.blocks = []
        live.start()
        seen.result = forward(*args, **keywords)
        self._context.blocks = []
        stream = hidden.numel() // _TOKENS
        seen.activations = {"stream": stream, "kept": kept, "forward": live.peak, "backward": backward}
        return seen

    def _prepare(self, layer: nn.Module) -> None:
        for block in blocks_of(layer):
            block.module.register_forward_pre_hook(lambda *_: self._enter(SPLIT))
            block.module.register_forward_hook(self._leave_block, with_kwargs=True)
        for experts in filter(is_experts, layer.modules()):
            if hasattr(experts, "binding"):  # one expert holds as much for each token, and is quicker to run
                for name, weight in list(experts.named_parameters(recurse=False)):
                    setattr(experts, name, nn.Parameter(weight[:1]))

    def _enter(self, region: int) -> None:
        self._live.region = region

    def _leave_block(self, _: nn.Module, args: Any, keywords: Any, result: Any) -> None:
        self._enter(BETWEEN)
        self._live.move(_first(result), BETWEEN)
        given = args[0] if args else keywords.get("hidden_states")
        if given is not None and given.requires_grad and torch.is_grad_enabled():
            _first(result).register_hook(lambda _: self._enter(SPLIT))
            given.register_hook(lambda _: self._enter(BETWEEN))


def _first(result: Any) -> Tensor:
    return result if isinstance(result, Tensor) else result[0]


class _KernelContext(PackedContext):
    """One sequence, with stand-ins that hold what a GPU's kernels do."""

    def __init__(self) -> None:
        tokens = np.zeros(_TOKENS + 1, np.int32)
        batch = lay_out([Group(tokens[:1], [Branch(tokens[1:], np.ones(_TOKENS, bool))])])
        super().__init__(batch, Device(_META, gpu=False))
        self.blocks: list[CachedLayer | ScanShape] = []

    def attend(self, spec: AttentionSpec, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        self.blocks.append(CachedLayer(q.size(1), k.size(1), k.size(2), v.size(2), spec.window))
        width = max(q.size(2), v.size(2))
        padded = [F.pad(x, (0, width - x.size(2))) if x.size(2) < width else x.contiguous() for x in (q, k, v)]
        return _Attention.apply(*padded)[..., : v.size(2)]

    def scan(self, layer: int, q: Tensor, k: Tensor, v: Tensor, decay: Tensor, beta: Tensor) -> Tensor:
        self.blocks.append(ScanShape(v.size(1), k.size(2), v.size(2)))
        return FlaScan.apply(q, k, v, decay, beta)


class _FusedAttention(TorchFunctionMode):
    """On meta, torch would write out the scores."""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function is F.scaled_dot_product_attention and len(args) >= 3:
            return _Attention.apply(*args[:3])
        return function(*args, **kwargs or {})


class _Attention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        out = q.new_empty(*q.shape[:-1], v.size(-1))
        ctx.save_for_backward(q, k, v, out)
        return out

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, ...]:
        return tuple(x.new_empty(x.shape) for x in ctx.saved_tensors[:3])


class FlaScan(torch.autograd.Function):
    """The tensors of fla-core's chunked delta rule, without its arithmetic."""

    @staticmethod
    def forward(ctx: Any, *inputs: Tensor) -> Tensor:
        copies = [x.new_empty(x.shape) for x in inputs]  # normalised, summed, or made contiguous
        _, k, v, *_ = copies
        ctx.save_for_backward(*copies, v.new_empty(len(v), v.size(1), _FLA_CHUNK))  # each chunk's triangular system
        _held = _chunk_states(k, v)
        return torch.empty_like(v)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, ...]:
        *inputs, _ = ctx.saved_tensors
        _held = [_chunk_states(*inputs[1:3]) for _ in ("recomputed", "gradients")]
        return tuple(map(torch.empty_like, inputs))


def _chunk_states(k: Tensor, v: Tensor) -> list[Tensor]:
    """The state at each chunk's start, and each token's corrected key and two corrected values."""
    tokens, heads, value_dim = v.shape
    states = v.new_empty(-(-tokens // _FLA_CHUNK), heads, k.size(2), value_dim)
    return [states, v.new_empty(tokens, heads, k.size(2) + 2 * value_dim)]
