"""The kernels of a decoding step. The host's time to launch them bounds a GPU's speed, so there are few."""

import functools
import logging
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from suite.common.notices import notify
from suite.device import kernels, norm_and_gate
from suite.device.compiled import compiled

log = logging.getLogger(__name__)

MOST_PAGES = 65_535  # in one call: FlashAttention-2 spreads its sequences over a dimension of CUDA's grid


@compiled
def add_and_normalize(x: Tensor, update: Tensor, weight: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    total = x + update
    return total, F.rms_norm(total, weight.shape, weight, eps)


@compiled
def normalize_and_rotate_heads(
    qk: Tensor, q_weight: Tensor, k_weight: Tensor, heads: int, eps: float, cos: Tensor, sin: Tensor
) -> Tensor:
    """`qk` is [tokens, heads + kv_heads, dim]."""
    is_query = torch.arange(qk.size(1), device=qk.device)[:, None] < heads
    normalized, _ = norm_and_gate.normalize.plain(qk, torch.where(is_query, q_weight, k_weight), eps)
    return kernels.rotated.plain(normalized, cos, sin, 1)


@compiled
def store_tokens(k: Tensor, v: Tensor, keys: Tensor, values: Tensor, page: Tensor, offset: Tensor) -> None:
    keys[page, :, offset] = k
    values[page, :, offset] = v


@compiled
def convolve_token(x: Tensor, tail: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """`weight` is [taps, channels]. `tail`, [rows, taps - 1, channels], has the earlier inputs and takes `x` in."""
    inputs = torch.cat([tail, x[:, None]], dim=1)
    tail.copy_(inputs[:, 1:])
    out = (inputs.float() * weight).sum(1)  # rounded once, as a convolution's kernel does
    return (out if bias is None else out + bias).to(x.dtype)


class PageReads(NamedTuple):
    """To FlashAttention each page is a sequence. Its queries are those of all the rows that read it."""

    readers: Tensor  # [reads]: the rows, page after page
    query_bounds: Tensor  # [pages + 1], where a read has as many queries as a key-value head serves
    key_starts: Tensor  # [pages + 1], in units of a head's width
    key_counts: Tensor  # [pages]
    most_queries: int
    table: Tensor  # [rows x most pages]: each row's reads, and then -1


def attend_to_pages(q: Tensor, keys: Tensor, values: Tensor, reads: PageReads, scale: float | None) -> Tensor:
    """`q` is [rows, heads, dim], and the others are [pages, kv_heads, tokens, dim].

    A prompt's page is thus read once for all its completions, which a block table would not give.
    """
    pages, kv_heads, page, dim = keys.shape
    queries = q.unflatten(1, (kv_heads, -1)).transpose(1, 2).index_select(0, reads.readers).flatten(0, 1)
    shape = (pages - 1) * kv_heads * page + page, kv_heads, dim
    k, v = (memory.as_strided(shape, (dim, page * dim, 1)) for memory in (keys, values))
    layout = reads.query_bounds, reads.key_starts, reads.most_queries, page
    # varlen_attn would launch a second kernel, for the random state of a dropout that is not used.
    outs, log_sums, *_ = torch.ops.aten._flash_attention_forward(
        queries, k, v, *layout, 0.0, False, False, scale=scale, seqused_k=reads.key_counts
    )
    return merge_pages(q, outs, log_sums.flatten(), reads.table)


@compiled
def merge_pages(q: Tensor, outs: Tensor, log_sums: Tensor, table: Tensor) -> Tensor:
    """Weigh each page's result by its share of the softmax. `q` gives only the shape."""
    (rows, heads, dim), (queries, kv_heads, _) = q.shape, outs.shape
    group = heads // kv_heads
    width = len(table) // rows
    reads = table[: rows * width].view(rows, 1, width)
    head = torch.arange(heads, device=q.device)[:, None]
    query, kv_head = reads.clamp(min=0) * group + head % group, head // group  # [rows, heads, pages]
    logits = log_sums[kv_head * queries + query].masked_fill(reads < 0, -torch.inf)
    logits = logits[..., None].expand(-1, -1, -1, dim)  # all sums then have one shape, and so share a kernel
    weights = (logits - logits.amax(2, keepdim=True)).exp()
    return ((weights * outs[query, kv_head]).sum(2) / weights.sum(2)).to(q.dtype)


@functools.cache
def can_attend_to_pages(device: torch.device, dim: int) -> bool:
    """Tried once, since this is a rare use of FlashAttention. Two rows share a page and have one of their own each."""
    if dim % 8 or dim > kernels.WIDEST_FLASH_HEAD:
        return False
    if device.type == "meta":  # it has no values to compare
        return True
    generator = torch.Generator().manual_seed(0)
    q = torch.randn(2, 4, dim, generator=generator).to(device, torch.bfloat16)
    keys, values = torch.randn(2, 4, 2, 16, dim, generator=generator).to(q)
    lists = [0, 1, 0, 1], [0, 4, 6, 8], [0, 64, 96, 112], [16, 3, 9], [0, 2, 1, 3]
    readers, bounds, starts, counts, table = (torch.tensor(each, dtype=torch.int32, device=device) for each in lists)
    seen = [
        [torch.cat([x[0], x[page, :, :count]], 1).float() for x in (keys, values)] for page, count in ((2, 3), (3, 9))
    ]
    pairs = zip(q.float().view(2, 2, 2, dim), seen, strict=True)
    want = torch.stack([(own @ k.mT * dim**-0.5).softmax(-1) @ v for own, (k, v) in pairs]).view(q.shape)
    try:
        got = attend_to_pages(q, keys, values, PageReads(readers, bounds, starts, counts, 4, table.long()), None)
        if (got - want).norm() < 0.03 * want.norm():
            return True
    except Exception:  # a newer FlashAttention fails in many ways
        log.warning("FlashAttention cannot read the cache's pages", exc_info=True)
    notify("FlashAttention failed its check on the sampler's cache, so the built-in sampler will be slower.")
    return False
