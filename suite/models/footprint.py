"""The bytes that one model takes on one device, counted from its shape. docs/memory.md gives the method."""

import math
from dataclasses import dataclass
from functools import cached_property

from suite.config.parallel import stage_layers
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

    def inference(self, tokens: int, reading: str = "logprobs") -> float:
        """The most that a pass without gradients holds."""
        layer = self._own(tokens) * (3 * self._stream + max(self._mlp, self._attention(copies=False)))
        return max(layer, self._head_forward(tokens, reading))

    def training(self, tokens: int, microbatches: int, shared: bool, reading: str = "logprobs") -> float:
        """The most that forward and backward hold, beyond the gradient buffers. With `shared`, rows share prefixes."""
        layout, own = self.layout, self._own(tokens)
        layer = own * (2 * self._norm(self._stream) + self._attention(shared) + self._mlp_kept)
        chunk, rebuilt = max(self.chunks) * layer, 0.0
        if layout.recompute_granularity == "full":
            layers, run = max(self.chunks), layout.recompute_num_layers
            if layout.recompute_method == "uniform":
                run = math.gcd(run, *stage_layers(layout, self.model.layers))
                chunk, rebuilt = layers // run * own * self._stream, run * layer
            else:
                chunk, rebuilt = min(run, layers) * own * self._stream + max(0, layers - run) * layer, layer
        final = self.last * own * self._norm(self._stream)
        weight = 0 if self.lora else self.width * max(self._layer_experts, 2 * self._ffn * self.model.hidden)
        embedding = self.first * (not self.lora) * self.width * self.words * self.model.hidden
        peaks = (
            chunk + final + max(self._head_forward(tokens, reading), self._head_backward(tokens, reading)),
            chunk + rebuilt + weight + own * (self._stream + self._mlp / 2),
            embedding * (2 if self.model.tied and self.last and self.head == "lm" else 1),
        )
        return (self._in_flight(microbatches) - 1) * chunk + max(peaks)

    def _in_flight(self, microbatches: int) -> int:
        """The chunks' forward passes that wait for their backward, in Megatron's schedules."""
        pp, vpp, later = self.layout.pp, self.layout.vpp, self.layout.pp - 1 - self.stage
        return min(microbatches * vpp, 1 + (later if vpp == 1 else 2 * later + (vpp - 1) * pp))

    def _own(self, tokens: int) -> float:
        return tokens / self.layout.cp

    @property
    def _layer_experts(self) -> float:
        return 3 * self.model.experts * self.model.ffn * self.model.hidden / self.layout.ep

    @property
    def _ffn(self) -> float:
        return self.model.ffn / self.layout.tp

    # The rest are bytes per token, until the head's.

    @property
    def _stream(self) -> float:
        """One hidden state between the tensor-parallel blocks."""
        split = self.layout.sequence_parallel or self.model.experts
        return self.width * self.model.hidden / (self.layout.tp if split else 1)

    def _norm(self, size: float) -> float:
        """What a norm keeps, with its output. Without CUDA's fused kernel it keeps float32 copies."""
        return size + (size if self.gpu else size / self.width * (4 if self.lora else 8))

    def _attention(self, copies: bool) -> float:
        model, layout = self.model, self.layout
        queries = self.width * model.head_dim * model.heads / layout.tp
        keys = self.width * model.head_dim * max(1, model.kv_heads / layout.tp)
        kept = 2 * queries + 2 * keys
        if model.qk_norm:
            kept += self._norm(queries + keys) - queries - keys
        if not self.gpu and not (model.qk_norm and self.width == 4):
            kept += queries + keys  # the values are a view, which keeps the whole projection
        if (copies or layout.cp > 1) and layout.recompute_granularity == "selective":
            return kept
        return kept + queries * (not self.gpu) + 4 * keys * copies + (queries * (layout.cp > 1))

    @property
    def _mlp(self) -> float:
        """The most that exists at once. Routing is taken to be even."""
        model = self.model
        if not model.experts:
            return 5 * self.width * self._ffn
        return model.top_k * (3 * self._stream + 4 * self.width * self._ffn)

    @property
    def _mlp_kept(self) -> float:
        model = self.model
        if not model.experts:
            return self._mlp
        routing = 9 * model.experts / self.layout.tp
        return model.top_k * (self._stream + 5 * self.width * self._ffn) + routing

    def _logits(self, tokens: int, reading: str) -> float:
        """The elements of one chunk of logits."""
        chunk = (2048 if self.gpu else 512) // (4 if reading == "divergence" else 1)
        return min(self._own(tokens), chunk) * self.words

    def _head_forward(self, tokens: int, reading: str) -> float:
        if not self.last:
            return 0
        states = 2 * self._own(tokens) * self.width * self.model.hidden
        return states + self._logits(tokens, reading) * {"logprobs": 8, "divergence": 32}.get(reading, 0)

    def _head_backward(self, tokens: int, reading: str) -> float:
        if not self.last or reading not in ("logprobs", "divergence"):
            return 0
        states = 2 * self._own(tokens) * self.width * self.model.hidden
        weight = 0 if self.lora else self.words * self.model.hidden
        logits = self._logits(tokens, reading) * (8 if reading == "logprobs" else 32)
        return states + 4 * weight + max(logits, 2 * weight * (self.width == 2))
