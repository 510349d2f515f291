"""The KV cache, in pages. A prompt's keys are stored, and read, once for all its completions."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from suite.batch.groups import Array
from suite.device.device import Device
from suite.device.kernels import attention_scores
from suite.models.architecture import Architecture

# It takes a layer's number, and its k and v as [tokens, kv_heads, dim].
CacheWriter = Callable[[int, Tensor, Tensor], None]

_HIDDEN = -1e30  # finite, so that a page with no visible key has a softmax too
_ROW = np.dtype([("prompt", np.int64), ("start", np.int64), ("position", np.int64)])  # start: the prompt's length
_PAGE = np.dtype([("owner", np.int64), ("number", np.int64)])  # a prompt or a row, and the page's place in it


def elements_per_token(model: Architecture) -> int:
    return model.layers * 2 * model.kv_heads * model.head_dim


@dataclass(frozen=True)
class _Step:
    """The indices that all layers share for one token. A slot is one head of one row reading one page."""

    store: CacheWriter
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

    def __init__(self, model: Architecture, dtype: torch.dtype, device: Device, page: int) -> None:
        self._model, self._device, self._page = model, device, page
        shape = 2, 0, model.kv_heads, page, model.head_dim
        self._layers = [torch.empty(shape, dtype=dtype, device=device.handle) for _ in range(model.layers)]
        self._rows = np.zeros(0, _ROW)  # in the order of their prompts
        self._shared, self._own = np.zeros(0, _PAGE), np.zeros(0, _PAGE)

    @property
    def capacity(self) -> int:
        """In pages."""
        return self._layers[0].size(1)

    def grow(self, pages: int) -> None:
        """One layer at a time, so that the old memory and the new never exist together."""
        shared, own, before = len(self._shared), len(self._own), self.capacity
        for number, old in enumerate(self._layers):
            new = self._layers[number] = old.new_zeros(2, pages, *old.shape[2:])  # hidden values are multiplied too
            new[:, :shared], new[:, pages - own :] = old[:, :shared], old[:, before - own :]

    def add(self, lengths: Array, samples: Array) -> CacheWriter:
        """Append `samples` rows for each prompt. The result stores the keys of these prompts, laid end to end."""
        prompts = self._rows["prompt"].max(initial=-1) + 1 + np.arange(len(lengths))
        counts = -(-lengths // self._page)
        positions, first_pages = _counting(lengths), len(self._shared) + counts.cumsum() - counts
        self._shared = _append(self._shared, prompts.repeat(counts), _counting(counts))
        self._rows = _append(self._rows, prompts.repeat(samples), lengths.repeat(samples), lengths.repeat(samples) - 1)
        return self._storing(first_pages.repeat(lengths) + positions // self._page, positions % self._page)

    def advance(self) -> Tensor:
        """Make room for one more token of each row, and return its position."""
        rows = self._rows
        rows["position"] += 1
        numbers, offsets = np.divmod(rows["position"] - rows["start"], self._page)
        full = np.flatnonzero(offsets == 0)
        self._own = _append(self._own, full, numbers[full])
        last = np.flatnonzero(self._own["number"] == numbers[self._own["owner"]])
        self._step = self._plan(self._storing(self.capacity - 1 - last[self._own["owner"][last].argsort()], offsets))
        return self._device.put(rows["position"].copy())

    def attend(self, layer: int, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        """Attend within each page, then weigh the pages by their shares of the softmax."""
        step, dim, kv_heads = self._step, self._model.head_dim, self._model.kv_heads
        step.store(layer, k, v)
        keys, values = ([x[shelf] for shelf in step.shelves] for x in self._layers[layer])

        def by_page(multiply: Callable[[Tensor, Tensor], Tensor], x: Tensor, matrices: list[Tensor]) -> Tensor:
            pairs = zip(x.split(step.slots), matrices, strict=True)
            return torch.cat([multiply(a.view(len(b), kv_heads, -1, x.size(1)), b).flatten(0, 2) for a, b in pairs])

        scores = by_page(attention_scores, q.reshape(-1, dim).index_select(0, step.queries), [x.mT for x in keys])
        scores = torch.add(step.masks[self._model.windows[layer]], scores, alpha=dim**-0.5, out=scores)
        weights = scores.softmax(-1)
        log_sums = scores.amax(-1).sub_(weights.amax(-1).log_())
        shares = log_sums.take(step.table).add_(step.padding).softmax(-1)
        outs = by_page(torch.matmul, weights.to(q.dtype), values).float()
        return F.embedding_bag(step.table, outs, per_sample_weights=shares, mode="sum").to(q.dtype).view(q.shape)

    def retire(self, finished: Array) -> None:
        """Drop the marked rows, and the prompts that have no row left. Each shelf's last pages fill its gaps."""
        self._rows = self._rows[~finished]
        self._shared, shared_moves = _close_gaps(self._shared, np.isin(self._shared["owner"], self._rows["prompt"]))
        self._own, own_moves = _close_gaps(self._own, ~finished[self._own["owner"]])
        self._own["owner"] -= finished.cumsum()[self._own["owner"]]
        moves = np.concatenate([shared_moves, self.capacity - 1 - own_moves], axis=1)
        if moves.size:
            gaps, movers = self._device.put(moves)
            for memory in self._layers:
                memory.index_copy_(1, gaps, memory.index_select(1, movers))

    def _storing(self, pages: Array, offsets: Array) -> CacheWriter:
        heads, layers = self._model.kv_heads, self._layers  # a cycle through `self` would outlive the sampling
        places = self._device.put(((pages[:, None] * heads + np.arange(heads)) * self._page + offsets[:, None]).ravel())

        def store(layer: int, k: Tensor, v: Tensor) -> None:
            layers[layer].flatten(1, 3).index_copy_(1, places, torch.stack([k, v]).flatten(1, 2))

        return store

    def _plan(self, store: CacheWriter) -> _Step:
        model, page, put = self._model, self._page, self._device.put
        seats, (readers, first, stop, table) = self._reads()

        # Within a page, the queries of one key-value head lie together.
        shapes = [(len(self._shared), seats), (len(self._own), 1)]
        slots = [pages * width * model.heads for pages, width in shapes]
        counting = torch.arange(sum(slots), device=self._device.handle)
        parts = zip(counting.split(slots), shapes, strict=True)
        order = torch.cat([x.view(*shape, model.kv_heads, -1).transpose(1, 2).flatten() for x, shape in parts])
        reads, heads = order // model.heads, order % model.heads
        slot_of = torch.empty_like(order).index_copy_(0, order, counting).view(-1, model.heads)

        places = put(first)[:, None] + torch.arange(page, device=self._device.handle)
        unused, behind = places >= put(stop)[:, None], put(self._rows["position"][readers])[:, None] - places
        masks = {
            window: ((unused | (behind >= window) if window else unused).float() * _HIDDEN)[reads]
            for window in set(model.windows)
        }
        padding = put(np.where(table < 0, -math.inf, 0).astype(np.float32))[:, None].expand(-1, model.heads, -1)
        return _Step(
            store=store,
            shelves=(slice(len(self._shared)), slice(self.capacity - len(self._own), None)),
            slots=slots,
            queries=put(readers)[reads] * model.heads + heads,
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


def _close_gaps(pages: Array, kept: Array) -> tuple[Array, Array]:
    """The pages that stay, and the moves that put them in place: where to, and where from."""
    size = int(kept.sum())
    gaps, movers = np.flatnonzero(~kept[:size]), size + np.flatnonzero(kept[size:])
    pages[gaps] = pages[movers]
    return pages[:size], np.stack([gaps, movers])
