"""The KV cache, in pages. A prompt's keys are stored, and read, once for all its completions."""

import itertools
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from suite.batch.groups import Array
from suite.device import decoding
from suite.device.device import Device, has_fast_kernels
from suite.device.kernels import attention_scores
from suite.models.cache_shape import CachedLayer, CacheShape

T = TypeVar("T")

# It takes a layer's place in the CacheShape, and its k and v as [tokens, kv_heads, dim]. A latent layer has no v.
CacheWriter = Callable[[int, Tensor, Tensor | None], None]

_HIDDEN = -1e30  # finite, so that a page with no visible key has a softmax too
# A row's `start` is its prompt's length, and `longest` the length that its sequence may reach.
# RoPE adds its `shift` to its `position`.
_ROW = np.dtype([(name, np.int64) for name in ("prompt", "start", "position", "longest", "shift")])
_PAGE = np.dtype([("owner", np.int64), ("number", np.int64)])  # a prompt or a row, and the page's place in it


@dataclass(frozen=True)
class History:
    """One sequence's part of the cache, outside the pages."""

    length: int
    layers: list[list[Tensor]]  # for each layer, its k and any v, as [tokens, kv_heads, dim]
    states: dict[int, Tensor]
    shift: int

    @property
    def nbytes(self) -> int:
        return sum(tensor.nbytes for tensor in (*itertools.chain(*self.layers), *self.states.values()))


@dataclass(frozen=True)
class _Step:
    """The indices that layers with the same heads share for one token. A slot is one head of a row reading one page."""

    shelves: tuple[slice, slice]  # the prompts' pages, and the completions'
    slots: list[int]  # of each shelf
    queries: Tensor  # [slots]
    masks: dict[int | None, Tensor]  # by window: [slots, page]
    table: Tensor  # [rows x heads, pages]: the slots of each query
    padding: Tensor  # the same shape


class Cache:
    """A row is a running completion. Prompts' pages fill the memory from its start and rows' pages from its end.

    Neither shelf has gaps, so attention reads each in place with one batched product, and finished rows cost nothing.
    """

    def __init__(self, shape: CacheShape, dtype: torch.dtype, device: Device, page: int) -> None:
        self._shape = shape
        self._device = device
        self._page = page
        self.capacity = 0  # in pages
        self._layers = [
            [torch.empty(0, layer.kv_heads, page, dim, dtype=dtype, device=device.handle) for dim in layer.stored_dims]
            for layer in shape.layers
        ]
        self._rows = np.zeros(0, _ROW)  # in the order of their prompts
        self._shared, self._own = np.zeros(0, _PAGE), np.zeros(0, _PAGE)
        self.states: dict[int, Tensor] = {}  # of convolutions and recurrent layers, each as [rows, ...]
        self.lone_sequence: Any = None  # the one row of a model that has no pages

    @property
    def longest(self) -> Array:
        return self._rows["longest"]

    @property
    def prompt_pages(self) -> int:
        return len(self._shared)

    @property
    def used_pages(self) -> int:
        return len(self._shared) + len(self._own)

    def resize(self, pages: int) -> None:
        """One layer at a time, so that the old memory and the new never exist together."""
        shared, own = len(self._shared), len(self._own)
        for memories in self._layers:
            for number, old in enumerate(memories):
                new = memories[number] = old.new_zeros(pages, *old.shape[1:])  # hidden values are multiplied too
                new[:shared] = old[:shared]
                new[pages - own :] = old[self.capacity - own :]
        self.capacity = pages

    def add_states(self, number: int, states: Tensor) -> None:
        """Those of the rows that were added last."""
        self.states[number] = torch.cat([self.states[number], states]) if number in self.states else states

    def add(
        self, lengths: Array, samples: Array, longest: Array, shifts: Array | int = 0, drawn: Array | int = 0
    ) -> CacheWriter:
        """Append `samples` rows for each prompt. `shifts` and `drawn`, the tokens that it already has, are per row.

        The result stores keys that lie end to end: those of each prompt, and then those of its rows' drawn tokens.
        """
        page = self._page
        prompts = self._rows["prompt"].max(initial=-1) + 1 + np.arange(len(lengths))
        rows = len(self._rows) + np.arange(samples.sum())
        shifts, drawn = np.broadcast_to(shifts, len(rows)), np.broadcast_to(drawn, len(rows))
        owners, starts = prompts.repeat(samples), lengths.repeat(samples)
        self._rows = _append(self._rows, owners, starts, starts + drawn - 1, longest.repeat(samples), shifts)
        self._shared, shared_pages = _with_pages(self._shared, prompts, lengths, page)
        self._own, own_pages = _with_pages(self._own, rows, drawn, page)

        order = np.concatenate([prompts.repeat(lengths), owners.repeat(drawn)]).argsort(kind="stable")
        pages = np.concatenate([shared_pages, self.capacity - 1 - own_pages])
        offsets = np.concatenate([_counting(lengths), _counting(drawn)]) % page
        return self._storing(pages[order], offsets[order])

    def history(self, row: int) -> History:
        """A copy of all that the row has read."""
        prompt, start, position, _, shift = self._rows[row].item()
        before, after = np.arange(start), np.arange(position + 1 - start)
        shared = _pages_of(self._shared, prompt)[before // self._page]
        own = self.capacity - 1 - _pages_of(self._own, row)[after // self._page]
        places = np.stack([np.concatenate([shared, own]), np.concatenate([before, after]) % self._page])
        page, offset = self._device.put(places)
        layers = [[memory[page, :, offset] for memory in memories] for memories in self._layers]
        states = {number: states[row].clone() for number, states in self.states.items()}
        return History(position + 1, layers, states, shift)

    def advance(self) -> Tensor:
        """Make room for one more token of each row, and return its position."""
        rows = self._rows
        rows["position"] += 1
        numbers, offsets = np.divmod(rows["position"] - rows["start"], self._page)
        full = np.flatnonzero(offsets == 0)
        self._own = _append(self._own, full, numbers[full])
        last = np.flatnonzero(self._own["number"] == numbers[self._own["owner"]])
        self._store = self._storing(self.capacity - 1 - last[self._own["owner"][last].argsort()], offsets)
        self._plans: dict[tuple[object, ...], Any] = {}
        return self._device.put(rows["position"] + rows["shift"])

    def attend(
        self,
        number: int,
        q: Tensor,
        k: Tensor,
        v: Tensor | None,
        scale: float | None = None,
        softcap: float | None = None,
        sinks: Tensor | None = None,
    ) -> Tensor:
        """Attend within each page, then weigh the pages by their shares of the softmax."""
        layer, memories = self._shape.layers[number], self._layers[number]
        self._store(number, k, v)
        is_plain = v is not None and k.shape == v.shape and not (layer.window or softcap) and sinks is None
        if is_plain and has_fast_kernels(q) and self._fits_flash(q):
            reads = self._planned(Cache._page_reads, layer)
            return decoding.attend_to_pages(q, memories[0], memories[1], reads, scale)
        step = self._planned(Cache._plan, layer)
        keys = [memories[0][shelf].mT for shelf in step.shelves]
        values = [memories[-1][shelf, :, :, : layer.value_dim] for shelf in step.shelves]

        def by_page(multiply: Callable[[Tensor, Tensor], Tensor], x: Tensor, matrices: list[Tensor]) -> Tensor:
            pairs = zip(x.split(step.slots), matrices, strict=True)
            products = [multiply(a.view(len(b), layer.kv_heads, -1, x.size(1)), b) for a, b in pairs]
            return torch.cat([product.flatten(0, 2) for product in products])

        scores = by_page(attention_scores, q.reshape(-1, layer.key_dim).index_select(0, step.queries), keys)
        scale = scale or layer.key_dim**-0.5
        if softcap:
            scores.mul_(scale / softcap).tanh_()
        scores = torch.add(step.masks[layer.window], scores, alpha=softcap or scale, out=scores)
        weights = scores.softmax(-1)
        log_sums = scores.amax(-1).sub_(weights.amax(-1).log_()).take(step.table).add_(step.padding)
        if sinks is None:
            shares = log_sums.softmax(-1)
        else:  # a sink is one more page, which has no values
            shares = torch.cat([log_sums, sinks.float().repeat(len(q))[:, None]], dim=1).softmax(-1)[:, :-1]
        outs = by_page(torch.matmul, weights.to(q.dtype), values).float()
        out = F.embedding_bag(step.table, outs, per_sample_weights=shares, mode="sum")
        return out.to(q.dtype).view(len(q), layer.heads, layer.value_dim)

    def retire(self, finished: Array) -> None:
        """Drop the marked rows, and the prompts that have no row left. Each shelf's last pages fill its gaps."""
        if not self._shape.paged:
            self.lone_sequence = None
            return
        self._rows = self._rows[~finished]
        self._shared, shared_moves = _close_gaps(self._shared, np.isin(self._shared["owner"], self._rows["prompt"]))
        self._own, own_moves = _close_gaps(self._own, ~finished[self._own["owner"]])
        self._own["owner"] -= finished.cumsum()[self._own["owner"]]
        moves = np.concatenate([shared_moves, self.capacity - 1 - own_moves], axis=1)
        if moves.size:
            gaps, movers = self._device.put(moves)
            for memory in itertools.chain(*self._layers):
                memory.index_copy_(0, gaps, memory.index_select(0, movers))
        if self.states:
            staying = self._device.put(np.flatnonzero(~finished))
            for number, states in self.states.items():
                self.states[number] = states.index_select(0, staying)

    def _storing(self, pages: Array, offsets: Array) -> CacheWriter:
        layers = self._layers  # a cycle through `self` would outlive the sampling
        page, offset = self._device.put(np.stack([pages, offsets]))

        def store(number: int, k: Tensor, v: Tensor | None) -> None:
            if v is None:
                layers[number][0][page, :, offset] = k
            else:
                decoding.store_tokens(k, v, layers[number][0], layers[number][1], page, offset)

        return store

    def _fits_flash(self, q: Tensor) -> bool:
        return self.used_pages <= decoding.MOST_PAGES and decoding.can_attend_to_pages(q.device, q.size(-1))

    def _planned(self, plan: Callable[["Cache", int, int], T], layer: CachedLayer) -> T:
        """Once a step for all layers with these heads."""
        key = plan, layer.heads, layer.kv_heads
        if key not in self._plans:
            self._plans[key] = plan(self, layer.heads, layer.kv_heads)
        return self._plans[key]

    def _page_reads(self, heads: int, kv_heads: int) -> decoding.PageReads:
        page, put, group = self._page, self._device.put, heads // kv_heads
        seats, (readers, first, stop, table) = self._reads()
        shared, own = np.arange(len(self._shared)), np.arange(len(self._own))
        read_bounds = np.concatenate([shared * seats, len(shared) * seats + own, [len(readers)]])
        starts = np.concatenate([shared, self.capacity - len(own) + own]) * kv_heads * page
        counts = (stop - first).clip(max=page)[read_bounds[:-1]]
        layout = read_bounds * group, np.append(starts, starts[-1] + page), counts
        bounds, key_starts, key_counts = (put(each.astype(np.int32)) for each in layout)
        return decoding.PageReads(put(readers), bounds, key_starts, key_counts, seats * group, put(table.ravel()))

    def _plan(self, heads: int, kv_heads: int) -> _Step:
        page, put = self._page, self._device.put
        seats, (readers, first, stop, table) = self._reads()

        # Within a page, the queries of one key-value head lie together.
        shapes = [(len(self._shared), seats), (len(self._own), 1)]
        slots = [pages * width * heads for pages, width in shapes]
        counting = torch.arange(sum(slots), device=self._device.handle)
        parts = zip(counting.split(slots), shapes, strict=True)
        order = torch.cat([x.view(*shape, kv_heads, -1).transpose(1, 2).flatten() for x, shape in parts])
        reads = order // heads
        slot_of = torch.empty_like(order).index_copy_(0, order, counting).view(-1, heads)

        places = put(first)[:, None] + torch.arange(page, device=self._device.handle)
        unused, behind = places >= put(stop)[:, None], put(self._rows["position"][readers])[:, None] - places
        masks = {
            window: ((unused | (behind >= window) if window else unused).float() * _HIDDEN)[reads]
            for window in {layer.window for layer in self._shape.layers}
        }
        padding = put(np.where(table < 0, -math.inf, 0).astype(np.float32))[:, None].expand(-1, heads, -1)
        return _Step(
            shelves=(slice(len(self._shared)), slice(self.capacity - len(self._own), None)),
            slots=slots,
            queries=put(readers)[reads] * heads + order % heads,
            masks=masks,
            table=slot_of[put(table.clip(0))].mT.flatten(0, 1).contiguous(),
            padding=padding.flatten(0, 1),
        )

    def _reads(self) -> tuple[int, tuple[Array, Array, Array, Array]]:
        """Every page is read once by each of its rows; a prompt's page has as many seats as the largest group.

        For each read: the row, the page's first position, and where the keys end. Then each row's reads, or -1.
        """
        rows, shared, own, page = self._rows, self._shared, self._own[::-1], self._page
        begin, end = (np.searchsorted(rows["prompt"], shared["owner"], side) for side in ("left", "right"))
        seats = int((end - begin).max())
        seated = begin[:, None] + np.arange(seats)
        taken = np.concatenate([(seated < end[:, None]).ravel(), np.ones(len(own), bool)])
        readers = np.concatenate([seated.ravel().clip(max=len(rows) - 1), own["owner"]])
        numbers, starts = shared["number"].repeat(seats), rows["start"][own["owner"]]
        first = np.concatenate([numbers * page, starts + own["number"] * page])
        stop = np.concatenate([rows["start"][begin].repeat(seats), rows["position"][own["owner"]] + 1])
        columns = -(-first // page)
        table = np.full((len(rows), columns.max() + 1), -1)
        table[readers[taken], columns[taken]] = np.flatnonzero(taken)
        return seats, (readers, first, stop, table)


def _counting(sizes: Array) -> Array:
    """From 0 up to each size in turn."""
    return np.arange(sizes.sum()) - (sizes.cumsum() - sizes).repeat(sizes)


def _append(records: Array, *columns: Array) -> Array:
    return np.concatenate([records, np.stack(columns, axis=1).view(records.dtype)[:, 0]])


def _with_pages(shelf: Array, owners: Array, lengths: Array, page: int) -> tuple[Array, Array]:
    """The shelf with pages for so many tokens of each owner, and each token's page."""
    counts = -(-lengths // page)
    first_pages = len(shelf) + counts.cumsum() - counts
    longer = _append(shelf, owners.repeat(counts), _counting(counts))
    return longer, first_pages.repeat(lengths) + _counting(lengths) // page


def _pages_of(shelf: Array, owner: int) -> Array:
    """Their places on the shelf, in the order of their tokens."""
    places = np.flatnonzero(shelf["owner"] == owner)
    return places[shelf["number"][places].argsort()]


def _close_gaps(pages: Array, kept: Array) -> tuple[Array, Array]:
    """The pages that stay, and the moves that put them in place: where to, and where from."""
    size = int(kept.sum())
    gaps, movers = np.flatnonzero(~kept[:size]), size + np.flatnonzero(kept[size:])
    pages[gaps] = pages[movers]
    return pages[:size], np.stack([gaps, movers])
