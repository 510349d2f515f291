"""Counting the tensors that code on the meta device has alive."""

import contextlib
import weakref
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from suite.device.compiled import compiled
from suite.models.layer_costs import TokenBytes

SPLIT, BETWEEN, PER_KEY = range(3)  # the fields of TokenBytes


class LiveBytes(TorchDispatchMode):
    """Each tensor belongs to the `region` in which it was made."""

    def __init__(self, tokens: int) -> None:
        super().__init__()
        self.region = BETWEEN
        self._tokens = tokens
        self._sizes: dict[int, tuple[int, int]] = {}  # by storage: its region and its bytes
        self._live = self._start = self._peak = np.zeros(3)
        self._in_kernel = False

    def start(self) -> None:
        """`growth` and `peak` count from here."""
        self._start = self._peak = self._live.copy()

    @property
    def growth(self) -> TokenBytes:
        return self._per_token(self._live)

    @property
    def peak(self) -> TokenBytes:
        return self._per_token(self._peak)

    def move(self, tensor: Tensor, region: int) -> None:
        if (key := tensor.untyped_storage()._cdata) in self._sizes:
            self._release(key)
            self._add(key, region, tensor.untyped_storage().nbytes())

    @contextlib.contextmanager
    def fusing(self) -> Iterator[None]:
        """On a GPU, a compiled function writes nothing but its results."""
        unfused = compiled.__call__

        def fused(function: Any, *args: Any) -> Any:
            self._in_kernel = True
            try:
                result = function.plain(*args)
            finally:
                self._in_kernel = False
            self._note(result, args)
            return result

        compiled.__call__ = fused  # type: ignore[method-assign, assignment]
        try:
            yield
        finally:
            compiled.__call__ = unfused  # type: ignore[method-assign]

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if op is torch.ops.aten._local_scalar_dense.default and args[0].is_meta:
            return torch.zeros((), dtype=args[0].dtype).item()
        if op is torch.ops.aten.cat.default and len(args[0]) == 1:  # a GPU's grouped product joins no parts
            return args[0][0].detach()
        result = op(*args, **kwargs or {})
        if not self._in_kernel:
            self._note(result, args)
        return result

    def _note(self, result: Any, arguments: Any) -> None:
        given = {x.untyped_storage()._cdata for x in tree_leaves(arguments) if isinstance(x, Tensor)}
        for tensor in tree_leaves(result):
            if not isinstance(tensor, Tensor) or not tensor.is_meta:
                continue
            storage = tensor.untyped_storage()
            if (key := storage._cdata) not in given and key not in self._sizes:
                self._add(key, PER_KEY if tensor.shape.count(self._tokens) > 1 else self.region, storage.nbytes())
                weakref.finalize(storage, self._release, key)
        if self._live.sum() > self._peak.sum():
            self._peak = self._live.copy()

    def _add(self, key: int, region: int, size: int) -> None:
        self._sizes[key] = region, size
        self._live[region] += size

    def _release(self, key: int) -> None:
        region, size = self._sizes.pop(key)
        self._live[region] -= size

    def _per_token(self, sizes: Any) -> TokenBytes:
        split, between, pairs = ((sizes - self._start) / self._tokens).tolist()
        return TokenBytes(split, between, pairs / self._tokens)
