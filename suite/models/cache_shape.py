"""What the built-in sampler keeps of the tokens that it has seen."""

from dataclasses import dataclass


@dataclass(frozen=True)
class CachedLayer:
    """The keys and values of one attention."""

    heads: int  # of the queries
    kv_heads: int
    key_dim: int
    value_dim: int
    window: int | None = None
    latent: bool = False  # the values are the first elements of the keys, and take no memory of their own

    @property
    def per_key(self) -> int:
        """The multiply-adds of one token with one key that it sees."""
        return self.heads * (self.key_dim + self.value_dim)

    @property
    def stored_dims(self) -> tuple[int, ...]:
        return (self.key_dim,) if self.latent else (self.key_dim, self.value_dim)


@dataclass(frozen=True)
class CacheShape:
    """Wherever it stands, `width` is the bytes of one value in the model's precision."""

    layers: tuple[CachedLayer, ...] = ()  # in the order in which a forward pass attends
    tail_values: int = 0  # per completion: the last inputs of all convolutions, in the model's precision
    state_values: int = 0  # per completion: the states of all recurrent layers, in float32
    why_not_paged: str | None = None  # one sequence is then sampled at a time, through transformers' own cache
    own_cache_problem: str | None = None  # that cache cannot be used either, so only the tokens are kept

    @property
    def paged(self) -> bool:
        return self.why_not_paged is None

    @property
    def notice(self) -> str | None:
        if self.paged:
            return None
        notice = f"The built-in sampler decodes one sequence at a time, which is slow, since {self.why_not_paged}."
        if self.own_cache_problem:
            notice += f" It computes the whole sequence again for each token, since {self.own_cache_problem}."
        return notice

    def token_bytes(self, width: int) -> int:
        return width * sum(layer.kv_heads * sum(layer.stored_dims) for layer in self.layers)

    def row_bytes(self, width: int) -> int:
        """What a running completion takes, whatever its length."""
        return width * self.tail_values + 4 * self.state_values

    def row_tokens(self, width: int) -> int:
        """As many tokens as take the same memory."""
        return -(-self.row_bytes(width) // max(1, self.token_bytes(width)))
