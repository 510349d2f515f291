"""The built-in sampler's fixed sizes. The memory estimate reads them too."""

PAGE = 64  # tokens, of the KV cache
PREFILL_TOKENS = 16_384  # in one pass
DRAW_ROWS = 512  # whose probabilities exist at once


def growth(limit: int) -> int:
    """The tokens that a running completion claims beyond those that it has, where it may reach `limit`."""
    return min(limit, max(PAGE, limit // 16))
