"""The seconds that one rank spends on a microbatch, and on an update. Nothing is taken to overlap."""

from typing import NamedTuple

from suite.memory.footprint import Footprint
from suite.memory.layers import LayerShare
from suite.models.layer_costs import LayerWork
from suite.models.traced import TracedArchitecture
from suite.timing.rates import HOST_LINK, HOST_MEMORY, Rates

# The bytes that pointwise kernels move in a forward pass, for each byte that a layer would keep for backward.
_POINTWISE = 1.7
_LORA_POINTWISE = 1.3  # times as many, for the adapters' thin products and sums
_HOSTED_POINTWISE = 1.3  # and for transformers' layers, of which less is compiled
_LAUNCH_SECONDS = 7e-4  # for the host to queue one layer's forward pass


class Text(NamedTuple):
    """What a microbatch holds."""

    tokens: float
    scored: float  # the tokens that the head reads
    seen: float  # the keys that a token sees on average, without a window

    def seen_within(self, window: int | None) -> float:
        """For positions that are spread evenly up to twice their mean."""
        if window is None or window >= 2 * self.seen:
            return self.seen
        return window - window**2 / (4 * self.seen)


class _Sweeps(NamedTuple):
    """How often a microbatch goes through a layer."""

    forward: float  # with recomputation
    backward: int
    weight_gradients: int


def microbatch_seconds(model: Footprint, rates: Rates, text: Text, reading: str, training: bool) -> float:
    """On the GPU, if the host keeps up."""
    sweeps, work = _sweeps(model, training), model.model.layer_work
    kinds = [(work[number], share) for number, share in model.layers.items()]
    layers = sum(kinds.count(kind) * _layer(model, rates, text, sweeps, *kind) for kind in set(kinds))
    return layers + _head(model, rates, text, sweeps, reading) + _sends(model, rates, text, sweeps)


def launch_seconds(model: Footprint, training: bool) -> float:
    """The least that a microbatch takes, however short it is."""
    sweeps = _sweeps(model, training)
    routing = 1.5 if model.model.experts else 1
    return len(model.layers) * _LAUNCH_SECONDS * routing * (sweeps.forward + 2 * sweeps.backward)


def update_seconds(model: Footprint, rates: Rates, gpus: int, on_host: bool) -> float:
    """Reducing the gradients, AdamW, and gathering the new weights."""
    layout = model.layout
    stage = gpus // layout.pp
    experts = 0 if model.lora else min(model.experts, model.trained)
    each = 4 + model.width  # a gradient and a weight
    seconds = rates.exchange(each * (model.trained - experts), stage // layout.tp, stage)
    seconds += rates.exchange(each * experts, stage // layout.ep, stage) if experts else 0
    seconds += 4 * model.trained / rates.memory  # zeroing the gradients
    moved = 36 + each  # for the norm, for AdamW's reading and writing of four tensors, and for rounding the weight
    per_parameter = max(moved / HOST_MEMORY, each / HOST_LINK) if on_host else moved / rates.memory
    return seconds + per_parameter * model.optimized(gpus)


def _sweeps(model: Footprint, training: bool) -> _Sweeps:
    if not training:
        return _Sweeps(forward=1, backward=0, weight_gradients=0)
    layout, again = model.layout, 0.0
    if layout.recompute_granularity == "full":
        some = min(1, layout.recompute_num_layers * layout.vpp / len(model.layers))
        again = some if layout.recompute_method == "block" else 1
    return _Sweeps(forward=1 + again, backward=1, weight_gradients=0 if model.lora else 1)


def _layer(model: Footprint, rates: Rates, text: Text, sweeps: _Sweeps, work: LayerWork, share: LayerShare) -> float:
    layout, shape = model.layout, model.model
    tokens = text.tokens / (layout.cp * layout.tp)  # each rank does this share of all the arithmetic
    routed = share.experts * layout.ep * shape.top_k / shape.experts if share.experts else 0
    flops = 2 * tokens * sum(sweeps)
    # A small microbatch waits for the weights, and for the float32 gradients that it adds to.
    weight_seconds = (model.width * (sweeps.forward + sweeps.backward) + 8 * sweeps.weight_gradients) / rates.memory
    seconds = max(flops * (work.products - routed) / rates.products, share.dense * weight_seconds)
    seconds += max(flops * routed / rates.grouped_products, share.experts * weight_seconds)

    pairs = sum(each.per_key * text.seen_within(each.window) for each in work.attention) + work.scanning
    backward = 2.5 * sweeps.backward / rates.attention_backward  # five products where the forward pass has two
    seconds += 2 * tokens * pairs * (sweeps.forward / rates.attention_forward + backward)

    pointwise = _POINTWISE * (sweeps.forward + 2 * sweeps.backward)
    if model.lora:
        pointwise *= _LORA_POINTWISE
    if isinstance(shape, TracedArchitecture):
        pointwise *= _HOSTED_POINTWISE
    seconds += pointwise * share.kept * text.tokens / layout.cp / rates.memory
    return seconds + _exchanges(model, rates, text, sweeps, work, has_experts=bool(share.experts))


def _exchanges(
    model: Footprint, rates: Rates, text: Text, sweeps: _Sweeps, work: LayerWork, has_experts: bool
) -> float:
    layout, shape = model.layout, model.model
    tokens, both = text.tokens / layout.cp, sweeps.forward + sweeps.backward
    states = tokens * shape.hidden * model.width
    # A split block gathers its input and scatters its output. Sequence parallelism gathers again for the weights.
    blocks = 1 if has_experts else 2
    again = sweeps.weight_gradients if layout.sequence_parallel or shape.experts else 0
    seconds = blocks * (2 * both + again) * rates.exchange(states, layout.tp, layout.tp)
    if has_experts:
        seconds += 2 * both * rates.exchange(states * shape.top_k / layout.tp, layout.ep, layout.ep)
    for attention in work.attention:  # context parallelism trades tokens for heads, and back
        values = (attention.heads + attention.kv_heads) * (attention.key_dim + attention.value_dim) / layout.tp
        seconds += both * rates.exchange(tokens * values * model.width, layout.cp, layout.tp * layout.cp)
    return seconds


def _head(model: Footprint, rates: Rates, text: Text, sweeps: _Sweeps, reading: str) -> float:
    if not model.last or reading not in ("logprobs", "divergence"):
        return 0
    products = 1 + sweeps.backward + sweeps.weight_gradients
    moved = model.width * (2 + 3 * sweeps.backward)  # for each logit
    if reading == "divergence":  # the teacher's logits too
        products += 1
        moved *= 3
    logits = text.scored / model.layout.cp * model.words
    return logits * (2 * products * model.model.hidden / rates.products + moved / rates.memory)


def _sends(model: Footprint, rates: Rates, text: Text, sweeps: _Sweeps) -> float:
    """Pipeline stages are taken to lie on different nodes."""
    layout = model.layout
    if layout.pp == 1:
        return 0
    states = text.tokens / layout.cp * next(iter(model.layers.values())).stream
    return layout.vpp * (1 + sweeps.backward) * states / rates.link(rates.node + 1)
