"""What one layer of a model computes and holds, for each token."""

from dataclasses import dataclass
from typing import NamedTuple

from suite.models.cache_shape import CachedLayer


@dataclass(frozen=True)
class ScanShape:
    """Of the gated delta rule."""

    heads: int
    key_dim: int
    value_dim: int


@dataclass(frozen=True)
class LayerWork:
    """Arithmetic is counted in multiply-adds."""

    products: int  # with the weights that a token meets
    attention: tuple[CachedLayer, ...] = ()  # as training computes it, with any latent expanded
    scans: tuple[ScanShape, ...] = ()

    @property
    def scanning(self) -> int:
        """A token reads the state with its key, corrects it, and reads it with its query."""
        return sum(3 * scan.heads * scan.key_dim * scan.value_dim for scan in self.scans)


class TokenBytes(NamedTuple):
    """Of activations in bfloat16, on one rank."""

    split: float = 0  # within the blocks that tensor parallelism splits
    between: float = 0  # outside them, where only sequence parallelism does
    per_key: float = 0  # for each token of the sequence, where attention writes out its scores


@dataclass(frozen=True)
class LayerMemory:
    split_weights: int  # the parameters that tensor parallelism splits
    expert_weights: int
    whole_weights: int
    stream: int  # the values of a token that the layer takes and gives
    kept: TokenBytes  # for backward
    forward: TokenBytes  # the most that a pass without gradients holds
    backward: TokenBytes  # the most that backward holds beyond what was kept
    rough: bool = False  # the layer cannot run without values, so its activations follow from its weights' shapes
