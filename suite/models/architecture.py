"""The shape of a decoder, and the Hugging Face name and shape of each of its weights."""

import math
from dataclasses import dataclass, field, replace
from typing import Literal

from suite.models.cache_shape import CachedLayer, CacheShape
from suite.models.layer_costs import LayerWork
from suite.models.tower import Tower
from suite.models.verdict import LogitTransform

# What reads the last hidden states: the vocabulary, one learned score, or nothing.
Head = Literal["lm", "score", "embedding"]
Shapes = dict[str, tuple[int, ...]]

EMBEDDING = "model.embed_tokens.weight"
FINAL_NORM = "model.norm.weight"
LM_HEAD = "lm_head.weight"
SCORE_HEAD = "score.weight"


@dataclass(frozen=True)
class MoeNames:
    block: str = "mlp"
    gate: str = "gate_proj"
    up: str = "up_proj"
    down: str = "down_proj"


@dataclass(frozen=True)
class Architecture:
    family: str  # the prefix of transformers' class names
    vocab: int
    hidden: int
    ffn: int  # of one expert, where there are experts
    layers: int
    heads: int
    kv_heads: int
    head_dim: int
    norm_eps: float
    max_positions: int
    tied: bool
    rope_frequencies: tuple[float, ...]
    windows: tuple[int | None, ...]  # per layer: how many keys a token sees, itself included
    classifier: bool = False  # it was saved with a score head in place of the vocabulary's
    qkv_bias: bool = False
    qk_norm: bool = False
    experts: int = 0
    top_k: int = 0
    normalize_top_k: bool = True
    moe_names: MoeNames = MoeNames()
    embedding_name: str = EMBEDDING
    head_name: str = LM_HEAD
    float32_router: bool = False  # the run's choice, not the file's
    own_dtypes: dict[str, str] = field(default_factory=dict, hash=False)  # of weights that ignore the run's dtype
    tower: Tower | None = None
    why_no_images: str = "it has no vision tower, or no preprocessor_config.json"  # if there is no `tower`

    def with_router_dtype(self, name: str | None) -> "Architecture":
        return replace(self, float32_router=name == "fp32")

    @property
    def output_name(self) -> str:
        """The weight that gives the logits."""
        return self.embedding_name if self.tied else self.head_name

    @property
    def logits(self) -> LogitTransform:
        return LogitTransform()

    @property
    def cache_shape(self) -> CacheShape:
        sizes = self.heads, self.kv_heads, self.head_dim, self.head_dim
        return CacheShape(tuple(CachedLayer(*sizes, window) for window in self.windows))

    @property
    def layer_work(self) -> list[LayerWork]:
        products = sum(map(math.prod, self.projections(0).values()))
        products += self.hidden * (self.experts + 3 * self.ffn * self.top_k)
        return [LayerWork(products, (attention,)) for attention in self.cache_shape.layers]

    def is_frozen(self, name: str) -> bool:
        """Whether the run freezes the part that holds this module or tensor of transformers' model."""
        return self.tower is not None and self.tower.part_of(name) in self.tower.frozen

    @property
    def frozen_weights(self) -> set[str]:
        """Those of these parts, by their names in the files."""
        return set()

    def expert_names(self, layer: int, expert: int) -> tuple[str, str, str]:
        """The gate, up and down projections."""
        names = self.moe_names
        prefix = f"model.layers.{layer}.{names.block}.experts.{expert}"
        return f"{prefix}.{names.gate}.weight", f"{prefix}.{names.up}.weight", f"{prefix}.{names.down}.weight"

    def router_name(self, layer: int) -> str:
        return f"model.layers.{layer}.{self.moe_names.block}.gate.weight"

    def projections(self, layer: int) -> dict[str, tuple[int, int]]:
        """The linear modules of a layer, experts aside, with their output and input sizes."""
        queries, keys = self.heads * self.head_dim, self.kv_heads * self.head_dim
        sizes = {
            "self_attn.q_proj": (queries, self.hidden),
            "self_attn.k_proj": (keys, self.hidden),
            "self_attn.v_proj": (keys, self.hidden),
            "self_attn.o_proj": (self.hidden, queries),
        }
        if not self.experts:
            sizes |= dict.fromkeys(("mlp.gate_proj", "mlp.up_proj"), (self.ffn, self.hidden))
            sizes["mlp.down_proj"] = (self.hidden, self.ffn)
        return {f"model.layers.{layer}.{name}": size for name, size in sizes.items()}

    def shapes(self, head: Head = "lm") -> Shapes:
        """Every weight, in the order of the weight stream."""
        shapes: Shapes = {EMBEDDING: (self.vocab, self.hidden)}
        for layer in range(self.layers):
            shapes |= self._layer_shapes(layer)
        shapes[FINAL_NORM] = (self.hidden,)
        if head == "score":
            shapes[SCORE_HEAD] = (1, self.hidden)
        elif head == "lm" and not self.tied:
            shapes[LM_HEAD] = (self.vocab, self.hidden)
        return shapes

    @property
    def parameters(self) -> int:
        outer = (1 if self.tied else 2) * self.vocab * self.hidden + self.hidden
        return outer + self.layers * sum(map(math.prod, self._layer_shapes(0).values()))

    def _layer_shapes(self, layer: int) -> Shapes:
        prefix = f"model.layers.{layer}"
        shapes: Shapes = {f"{prefix}.{norm}_layernorm.weight": (self.hidden,) for norm in ("input", "post_attention")}
        for module, size in self.projections(layer).items():
            shapes[f"{module}.weight"] = size
            if self.qkv_bias and module.endswith(("q_proj", "k_proj", "v_proj")):
                shapes[f"{module}.bias"] = size[:1]
        if self.qk_norm:
            shapes |= {f"{prefix}.self_attn.{norm}_norm.weight": (self.head_dim,) for norm in "qk"}
        if self.experts:
            shapes[self.router_name(layer)] = (self.experts, self.hidden)
        for expert in range(self.experts):
            gate, up, down = self.expert_names(layer, expert)
            shapes |= {gate: (self.ffn, self.hidden), up: (self.ffn, self.hidden), down: (self.hidden, self.ffn)}
        return shapes
