"""The KV cache of one wave of samples. A prompt's keys are stored, and read, once for all its completions."""

import math
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from suite.data.batch import Array
from suite.models.architecture import Architecture
from suite.runtime.device import Device
from suite.runtime.kernels import attention_scores


def cached_tokens(prompt_lengths: list[int], samples: list[int], new_tokens: int) -> int:
    return len(prompt_lengths) * max(prompt_lengths) + sum(samples) * new_tokens


def elements_per_token(model: Architecture) -> int:
    return model.layers * 2 * model.kv_heads * model.head_dim


class Cache:
    """Completions advance together. The running ones fill the first rows, so finished ones cost nothing."""

    def __init__(
        self, memory: Tensor, model: Architecture, device: Device, lengths: list[int], samples: list[int], new: int
    ) -> None:
        self._model, self._device = model, device
        shapes = [
            (model.layers, 2, rows, model.kv_heads, tokens, model.head_dim)
            for rows, tokens in ((len(lengths), max(lengths)), (sum(samples), new))
        ]
        sizes = [math.prod(shape) for shape in shapes]
        self._prompts, self._own = (
            x.view(shape) for x, shape in zip(memory[: sum(sizes)].split(sizes), shapes, strict=True)
        )
        self._prompts.zero_()  # masked places still enter the product with the values
        self._length = 0  # of every running completion

        # Each completion has a seat beside the others of its prompt, where they meet the prompt's keys together.
        self._seats_per_prompt = max(samples)
        prompts = np.repeat(np.arange(len(lengths)), samples)
        self._seats = device.put(prompts * max(samples) + np.concatenate([np.arange(count) for count in samples]))
        self._prompt_lengths = device.put(np.array(lengths)[prompts])
        self._masks: dict[int | None, Tensor] = {}

    def store_prompts(self, layer: int, prompts: Tensor, positions: Tensor, k: Tensor, v: Tensor) -> None:
        for cache, new in zip(self._prompts[layer], (k, v), strict=True):
            cache[prompts, :, positions] = new

    def advance(self) -> Tensor:
        """Make room for one more token of each running completion, and return its position."""
        positions = self._prompt_lengths + self._length
        self._length += 1
        prompt_places = torch.arange(self._prompts.size(4), device=positions.device).expand(len(positions), -1)
        own_places = self._prompt_lengths[:, None] + torch.arange(self._length, device=positions.device)
        behind = positions[:, None] - torch.cat([prompt_places, own_places], dim=1)
        unused = torch.cat([prompt_places >= self._prompt_lengths[:, None], own_places < 0], dim=1)
        self._masks = {
            window: (unused | (behind >= window) if window else unused)[:, None, None]
            for window in set(self._model.windows)
        }
        return positions

    def attend(self, layer: int, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        keys, values = self._own[layer, :, : len(q), :, : self._length]
        keys[:, :, -1], values[:, :, -1] = k, v
        q = q.unflatten(1, (self._model.kv_heads, -1))
        prompt_keys, prompt_values = self._prompts[layer]
        scores = [self._with_prompts(attention_scores, q, prompt_keys.mT), attention_scores(q, keys.mT)]
        scaled = torch.cat(scores, dim=-1).mul_(self._model.head_dim**-0.5)
        weights = scaled.masked_fill_(self._masks[self._model.windows[layer]], -math.inf).softmax(-1).to(q.dtype)
        on_prompt, on_own = weights.split([prompt_keys.size(2), self._length], dim=-1)
        return (self._with_prompts(torch.matmul, on_prompt, prompt_values) + on_own @ values).flatten(1, 2)

    def retire(self, finished: Array) -> Array:
        """Drop the rows marked as finished, moving the last ones into their places. Return the old row of each."""
        rows = np.arange(int((~finished).sum()))
        holes, movers = (np.flatnonzero(finished[: len(rows)]), len(rows) + np.flatnonzero(~finished[len(rows) :]))
        rows[holes] = movers
        if len(holes):
            used = self._own[:, :, :, :, : self._length]
            used[:, :, self._device.put(holes)] = used[:, :, self._device.put(movers)]
        kept = self._device.put(rows)
        self._seats, self._prompt_lengths = self._seats[kept], self._prompt_lengths[kept]
        return rows

    def _with_prompts(self, multiply: Callable[[Tensor, Tensor], Tensor], x: Tensor, matrices: Tensor) -> Tensor:
        """Multiply each row of [rows, kv_heads, queries, n] by its prompt's matrix in [prompts, kv_heads, n, m]."""
        seated = x.new_zeros(len(matrices) * self._seats_per_prompt, *x.shape[1:]).index_copy_(0, self._seats, x)
        together = seated.unflatten(0, (len(matrices), -1)).transpose(1, 2).flatten(2, 3)
        product = multiply(together, matrices).unflatten(2, (self._seats_per_prompt, -1))
        return product.transpose(1, 2).flatten(0, 1).index_select(0, self._seats)
