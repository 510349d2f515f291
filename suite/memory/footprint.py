"""The bytes that one model takes on one device, counted from its shape. docs/memory.md gives the method."""

import functools
import itertools
import math
from dataclasses import dataclass
from functools import cached_property

from suite.config.layouts import stage_layers
from suite.config.sections import Layout, LoraSettings
from suite.memory.layers import LayerShare, Running, layer_shares
from suite.models.architecture import Architecture, Head
from suite.models.held import HeldTensor
from suite.models.tower import PATCHES_PER_CALL, ModelPart, Tower
from suite.models.traced import TracedArchitecture
from suite.weights.adapters import choose_adapters

_ROW_PARALLEL = ("o_proj", "out_proj", "down_proj")
_adapters = functools.cache(choose_adapters)  # the search for a layout that fits asks hundreds of times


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
    shared: bool = False  # rows share prefixes
    longest: int = 0  # sequence

    @property
    def first(self) -> bool:
        return self.stage == 0

    @property
    def last(self) -> bool:
        return self.stage == self.layout.pp - 1

    @cached_property
    def layers(self) -> dict[int, LayerShare]:
        """This rank's share of each of its layers, by their numbers."""
        return dict(zip(itertools.chain(*self._numbers), self._layers, strict=True))

    @property
    def words(self) -> int:
        """This rank's share of the vocabulary."""
        return -(-self.model.vocab // self.layout.tp)

    @cached_property
    def dense(self) -> float:
        """Parameters, without the experts' and the adapters'."""
        model = self.model
        has_head = self.last and self.head == "lm" and not (model.tied and self.first)
        outside = model.outer_parameters if self.first and isinstance(model, TracedArchitecture) else 0
        outside += self._tower.parameters if self._tower else 0
        return (
            sum(layer.dense for layer in self._layers) + (self.first + has_head) * self.words * model.hidden + outside
        )

    @cached_property
    def experts(self) -> float:
        return sum(layer.experts for layer in self._layers)

    @cached_property
    def adapters(self) -> float:
        """Of each pair of factors, tensor parallelism splits one. An expert's lie with the expert."""
        if not (adapters := self.lora and _adapters(self.lora, self.model)):
            return 0
        size = 0.0
        for module, weight in adapters.linears.items():
            if self._holds(module):
                (outputs, inputs), tp = weight.sizes, self._ranks_of(weight)
                size += outputs + inputs / tp if module.endswith(_ROW_PARALLEL) else outputs / tp + inputs
        for name, weight in adapters.experts.items():
            size += self._holds(name) * weight.shape[0] * sum(weight.sizes) / self.layout.ep
        return adapters.rank * size

    @property
    def parameters(self) -> float:
        return self.dense + self.experts + self.adapters

    @cached_property
    def trained(self) -> float:
        if not (adapters := self.lora and _adapters(self.lora, self.model)):
            return self.parameters - self._frozen
        saved = {weight.stored: weight for name, weight in adapters.saved_with(self.head).items() if self._holds(name)}
        return self.adapters + sum(math.prod(weight.shape) / self._ranks_of(weight) for weight in saved.values())

    def optimized(self, gpus: int) -> float:
        """The parameters whose optimizer state is here. Experts have fewer copies to share it between."""
        copies, experts = gpus / self.layout.pp, 0 if self.lora or self._freezes("llm") else self.experts
        return (self.trained - experts) * self.layout.tp / copies + experts * self.layout.ep / copies

    def inference(self, tokens: int, reading: str = "logprobs") -> float:
        """The most that a pass without gradients holds."""
        own, layers = self._own(tokens), self._layers
        # A pipeline holds on to what it last sent. Interleaved, it also holds inputs that arrived early.
        in_transit = 3 if self.layout.vpp > 1 else int(not self.last)
        # On a later stage, transformers' code holds a stand-in for the embeddings.
        stand_in = isinstance(self.model, TracedArchitecture) and not self.first
        held = own * (in_transit + stand_in) * layers[0].stream
        working = max(own * max(layer.forward for layer in layers), self._encoding(tokens))
        return held + max(working, self._head(tokens, reading, training=False))

    def training(self, tokens: int, microbatches: int, reading: str = "logprobs") -> float:
        """The most that forward and backward hold, beyond the gradient buffers."""
        own = self._own(tokens)
        kept, rebuilt = max(map(self._kept, self._chunks))
        # Autograd holds the gradient of one weight at a time, and those of one block's activations.
        per_weight = 0 if self.lora else self.width
        backward = own * rebuilt + max(per_weight * layer.gradient + own * layer.backward for layer in self._layers)
        working = max(backward, self._head(tokens, reading, training=True))
        waiting = self._in_flight(microbatches) * (own * kept + self._tower_keeps(tokens))
        # The tower runs while its microbatch's layers keep nothing. Its backward holds a layer and the gradients.
        return waiting + max(working, (2 if self._tower_keeps(tokens) else 1) * self._encoding(tokens) - own * kept)

    @property
    def _tower(self) -> Tower | None:
        return self.model.tower if self.first else None

    def _freezes(self, part: ModelPart) -> bool:
        return self.model.tower is not None and part in self.model.tower.frozen

    @cached_property
    def _frozen(self) -> float:
        """The parameters of the parts that the run freezes."""
        tower = self._tower
        if not tower:
            return self.parameters * self._freezes("llm")
        sizes = {"vit": tower.parameters - tower.aligner_parameters, "aligner": tower.aligner_parameters}
        return sum((sizes | {"llm": self.parameters - tower.parameters})[part] for part in tower.frozen)

    def _patches(self, tokens: int) -> float:
        """If every token that the head does not read, or without sampling every token, is an image's."""
        share = 1 - self.scored if self.scored < 1 else 1
        return self._own(tokens) * share * self._tower.patches_per_token if self._tower else 0

    def _encoding(self, tokens: int) -> float:
        """One call of the tower: a layer's attention and its MLP, and the pixels."""
        if not (tower := self._tower):
            return 0
        each = self.width * (8 * tower.hidden + 2 * tower.ffn) + 32 * tower.patch_size**2
        return min(self._patches(tokens), PATCHES_PER_CALL) * each

    def _tower_keeps(self, tokens: int) -> float:
        """For backward: the input of each layer that is trained, and what the aligner makes."""
        if not (tower := self._tower) or (self._freezes("vit") and self._freezes("aligner")):
            return 0
        states = (0 if self._freezes("vit") else tower.layers + 2) + 4 * (1 + tower.deepstack)
        return self._patches(tokens) * self.width * tower.hidden * states

    def _kept(self, chunk: list[LayerShare]) -> tuple[float, float]:
        """For each token: what the chunk keeps for backward, and the most that recomputing adds to that."""
        layout, stream = self.layout, chunk[0].stream
        kept = [layer.kept for layer in chunk]
        if layout.recompute_granularity != "full":
            is_last = self.last and layout.vpp == 1
            return sum(kept) - is_last * (1 - self.scored) * chunk[-1].only_where_read, 0
        run = layout.recompute_num_layers
        if layout.recompute_method == "block":
            return len(kept[:run]) * stream + sum(kept[run:]), 0 if kept[run:] else max(kept)
        run = math.gcd(run, *stage_layers(layout, self.model.layers))
        runs = [sum(kept[start : start + run]) for start in range(0, len(kept), run)]
        return len(runs) * stream, max(runs)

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
        states = own * (self._layers[-1].stream + hidden) + scored * (1 + training) * hidden
        if reading not in ("logprobs", "divergence"):
            return states
        chunk = 2048 if self.gpu else 512
        each = 2 if self.gpu and self.width == 2 else self.width + 4  # only compiled kernels need no float32 copy
        if reading == "divergence" and each == 2:
            chunk, each = chunk // 2, 4  # the student's logits and the teacher's
        elif reading == "divergence":
            chunk, each = chunk // 4, 28  # seven float32 tensors
        logits = min(scored, chunk) * self.words
        # A CPU cannot add a 16-bit product to the float32 gradient without writing it out.
        product = self.words * hidden * (training and not self.lora and not self.gpu and self.width == 2)
        return states + max(each * logits, self.width * logits + product)

    def _own(self, tokens: int) -> float:
        return tokens / self.layout.cp

    @cached_property
    def _numbers(self) -> list[range]:
        """Of the layers in each of this rank's model chunks."""
        bounds = itertools.accumulate(stage_layers(self.layout, self.model.layers), initial=0)
        return [range(*pair) for pair in itertools.pairwise(bounds)][self.stage :: self.layout.pp]

    @cached_property
    def _chunks(self) -> list[list[LayerShare]]:
        running = Running(
            width=self.width,
            gpu=self.gpu,
            layout=self.layout,
            frozen_experts=bool(self.lora and not self.lora.target_parameters),
            shared=self.shared,
            longest=self.longest,
            last_scored=self.scored if self.last else 1,
        )
        shares = layer_shares(self.model, itertools.chain(*self._numbers), running)
        return [[shares[number] for number in numbers] for numbers in self._numbers]

    @cached_property
    def _layers(self) -> list[LayerShare]:
        return list(itertools.chain(*self._chunks))

    def _holds(self, name: str) -> bool:
        """A name outside the layers counts on both end stages."""
        if self.model.tower and self.model.tower.part_of(name) != "llm":
            return self.first
        layer = _layer_of(name)
        return self.first or self.last if layer is None else any(layer in numbers for numbers in self._numbers)

    def _ranks_of(self, weight: HeldTensor) -> int:
        """How many share it."""
        model = self.model
        if not isinstance(model, TracedArchitecture) or weight.stored[0] in (model.embedding_name, model.head_name):
            return self.layout.tp
        return self.layout.tp if weight.stored[0] in model.splits.weights else 1


@functools.cache
def _layer_of(name: str) -> int | None:
    return next((int(word) for word in name.split(".") if word.isdigit()), None)
