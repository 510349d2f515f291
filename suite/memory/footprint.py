"""The bytes that one model takes on one device, counted from its shape. docs/memory.md gives the method."""

import math
from dataclasses import dataclass
from functools import cached_property

from suite.config.layouts import stage_layers
from suite.config.sections import Layout, LoraSettings
from suite.models.architecture import Architecture, Head

_ROW_PARALLEL = ("o_proj", "down_proj")


@dataclass(frozen=True)
class Footprint:
    """What a rank of the pipeline stage `stage` holds. Tokens are counted per microbatch, before any split."""

    model: Architecture
    width: int  # bytes per weight and activation
    gpu: bool
    layout: Layout
    stage: int = 0
    head: Head = "lm"
    lora: LoraSettings | None = None
    scored: float = 1  # the share of the tokens that the head reads

    @property
    def first(self) -> bool:
        return self.stage == 0

    @property
    def last(self) -> bool:
        return self.stage == self.layout.pp - 1

    @cached_property
    def chunks(self) -> list[int]:
        """The layers of each of this rank's model chunks."""
        return stage_layers(self.layout, self.model.layers)[self.stage :: self.layout.pp]

    @property
    def words(self) -> int:
        """This rank's share of the vocabulary."""
        return -(-self.model.vocab // self.layout.tp)

    @cached_property
    def dense(self) -> float:
        """Parameters, without the experts' and the adapters'."""
        model, hidden = self.model, self.model.hidden
        layer = sum(map(math.prod, model.projections(0).values())) / self.layout.tp + (2 + model.experts) * hidden
        has_head = self.last and self.head == "lm" and not (model.tied and self.first)
        return sum(self.chunks) * layer + (self.first + has_head) * self.words * hidden

    @property
    def experts(self) -> float:
        return sum(self.chunks) * self._layer_experts

    @cached_property
    def adapters(self) -> float:
        """Of each pair of factors, tensor parallelism splits one."""
        if not self.lora:
            return 0
        size, tp = 0.0, self.layout.tp
        for module, (outputs, inputs) in self.model.projections(0).items():
            if {"all-linear", module.rpartition(".")[2]} & set(self.lora.target_modules):
                size += outputs + inputs / tp if module.endswith(_ROW_PARALLEL) else outputs / tp + inputs
        return sum(self.chunks) * self.lora.lora_rank * size

    @property
    def parameters(self) -> float:
        return self.dense + self.experts + self.adapters

    @property
    def trained(self) -> float:
        return self.adapters if self.lora else self.parameters

    def optimized(self, gpus: int) -> float:
        """The parameters whose optimizer state is here. Experts have fewer copies to share it between."""
        copies, experts = gpus / self.layout.pp, 0 if self.lora else self.experts
        return (self.trained - experts) * self.layout.tp / copies + experts * self.layout.ep / copies

    @property
    def cached_token(self) -> float:
        """One token's keys and values, in all layers."""
        return 2 * self.model.layers * self._keys

    def inference(self, tokens: int, reading: str = "logprobs") -> float:
        """The most that a pass without gradients holds."""
        # Four hidden states stay alive in a block: the stage's input, the layer's, the residual and the norm's output.
        layer = self._own(tokens) * (4 * self._stream + max(self._mlp_inference, self._attention_passing))
        # A pipeline holds on to what it last sent. Interleaved, it also holds inputs that arrived early.
        in_transit = 3 if self.layout.vpp > 1 else int(not self.last)
        # Each layer's dispatcher keeps its tokens' routing: a weight and a flag per expert, two indices per choice.
        routing = sum(self.chunks) * ((self.width + 1) * self.model.experts + 16 * self.model.top_k) / self.layout.tp
        held = self._own(tokens) * (in_transit * self._stream + routing)
        return held + max(layer, self._head(tokens, reading, training=False))

    def training(self, tokens: int, microbatches: int, shared: bool, reading: str = "logprobs") -> float:
        """The most that forward and backward hold, beyond the gradient buffers. With `shared`, rows share prefixes."""
        layout, own, layers = self.layout, self._own(tokens), max(self.chunks)
        layer = own * (4 * self._stream + self._attention_kept(shared) + self._mlp_kept)
        chunk, rebuilt = layers * layer, 0.0
        if layout.recompute_granularity == "full" and layout.recompute_method == "uniform":
            run = math.gcd(layout.recompute_num_layers, *stage_layers(layout, self.model.layers))
            chunk, rebuilt = layers // run * own * self._stream, run * layer
        elif layout.recompute_granularity == "full":
            run = min(layout.recompute_num_layers, layers)
            chunk, rebuilt = run * own * self._stream + (layers - run) * layer, layer * (run == layers)
        elif self.last and layout.vpp == 1 and not (layout.sequence_parallel or self.model.experts):
            chunk -= own * (1 - self.scored) * self._mlp_kept  # the last MLP runs only where the head reads
        # Autograd holds the gradient of one weight at a time, and those of one block's activations.
        weight = 0 if self.lora else self.width * (self._layer_experts or 2 * self._ffn * self.model.hidden)
        backward = rebuilt + weight + own * (self._stream + self._mlp_passing)
        return self._in_flight(microbatches) * chunk + max(backward, self._head(tokens, reading, training=True))

    def _in_flight(self, microbatches: int) -> int:
        """The chunks' forward passes that wait for their backward, in Megatron's schedules."""
        pp, vpp, later = self.layout.pp, self.layout.vpp, self.layout.pp - 1 - self.stage
        return min(microbatches * vpp, 1 + (later if vpp == 1 else 2 * later + (vpp - 1) * pp))

    def _head(self, tokens: int, reading: str, training: bool) -> float:
        """Logits exist for one chunk of the scored tokens at a time."""
        if not self.last:
            return 0
        own, hidden = self._own(tokens), self.width * self.model.hidden
        scored = min(own, tokens * self.scored)
        states = own * (self._stream + hidden) + scored * (1 + training) * hidden
        if reading not in ("logprobs", "divergence"):
            return states
        chunk = 2048 if self.gpu else 512
        each = 2 if self.gpu and self.width == 2 else self.width + 4  # only compiled kernels need no float32 copy
        if reading == "divergence":
            chunk, each = chunk // 4, 28  # seven float32 tensors
        logits = min(scored, chunk) * self.words
        # A CPU cannot add a 16-bit product to the float32 gradient without writing it out.
        product = self.words * hidden * (training and not self.lora and not self.gpu and self.width == 2)
        return states + max(each * logits, self.width * logits + product)

    def _own(self, tokens: int) -> float:
        return tokens / self.layout.cp

    @property
    def _layer_experts(self) -> float:
        return 3 * self.model.experts * self.model.ffn * self.model.hidden / self.layout.ep

    @property
    def _ffn(self) -> float:
        """The MLP's width here. Experts are not split, but tensor parallelism splits their tokens."""
        return self.model.ffn / self.layout.tp

    # The rest are bytes per token: what a block keeps for backward, or holds only in passing.

    @property
    def _stream(self) -> float:
        """One hidden state between the tensor-parallel blocks."""
        split = self.layout.sequence_parallel or self.model.experts
        return self.width * self.model.hidden / (self.layout.tp if split else 1)

    @property
    def _queries(self) -> float:
        return self.width * self.model.head_dim * self.model.heads / self.layout.tp

    @property
    def _keys(self) -> float:
        return self.width * self.model.head_dim * max(1, self.model.kv_heads / self.layout.tp)

    def _attention_kept(self, shared: bool) -> float:
        """The kernel's inputs and output, and what the norms of queries and keys read."""
        inputs = self._queries + 2 * self._keys
        outputs = 1 + (not self.gpu) + (self.layout.cp > 1)  # the CPU's kernel and context parallelism each copy it
        prefixes = 4 * self._keys * (shared and self.layout.recompute_granularity != "selective")
        return (1 + self.model.qk_norm) * inputs + outputs * self._queries + prefixes

    @property
    def _attention_passing(self) -> float:
        return 4 * self._queries + 4 * self._keys

    @property
    def _mlp_kept(self) -> float:
        """Routing is taken to be even."""
        model, inner = self.model, self.width * self._ffn
        if not model.experts:
            return 3 * inner
        inputs = 0 if self.lora else self._stream + inner  # frozen experts need no copy of theirs
        return model.top_k * (3 * inner + inputs) + 9 * model.experts / self.layout.tp

    @property
    def _mlp_inference(self) -> float:
        model, inner = self.model, 3 * self.width * self._ffn  # gate, up and their product
        if model.experts:
            # A routed token is permuted, exchanged and sorted by expert. So is its output, on the way back.
            copies = 2 if self.layout.ep == 1 else 3
            return model.top_k * (copies * self._stream + max(inner, 2 * self._stream))
        if self.last and not self.layout.sequence_parallel and self.scored < 0.9:
            return max(inner, self.scored * (self._stream + inner))  # the last MLP takes a copy of the scored tokens
        return inner

    @property
    def _mlp_passing(self) -> float:
        inner = self.width * self._ffn
        return self.model.top_k * (2 * self._stream + 3 * inner) if self.model.experts else 4 * inner
