"""Rows that are sorted by expert, and their products with the experts' matrices."""

import functools

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from suite.device import kernels
from suite.device.compiled import compiled
from suite.device.device import has_fast_kernels

# Multiplications. A GPU finishes a smaller product before the host has launched the next one. And in a layer whose
# experts together have less than 64 such, the host's launches set the pace even without further ones.
_WORTH_A_LAUNCH = 2**30
_LEAST_LAUNCHES = 64


class ExpertRows:
    """Which rows are whose. The grouped kernel reads that on the device, so the host does not wait for it."""

    def __init__(self, experts: Tensor, count: int, counts: list[int] | None = None) -> None:
        """`experts` is each row's, ascending, out of `count`. Give their `counts` if the host has them already."""
        self.experts = experts
        self.numbers = torch.arange(count, device=experts.device)
        self._ends = torch.searchsorted(experts, self.numbers, right=True, out_int32=True)
        self._counts = counts

    @functools.cached_property
    def sizes(self) -> Tensor:
        return self._ends.diff(prepend=self._ends.new_zeros(1))

    def linear(self, x: Tensor, weights: Tensor) -> Tensor:
        """Each row by its expert's matrix, of [experts, outputs, inputs]. An unused expert gets a zero gradient."""
        if not _suits_grouped_kernel(x, weights):
            return kernels.plain_linear(x, weights, self._host_counts())
        transposed = weights.mT
        if transposed.requires_grad and torch.is_grad_enabled():
            # On a B200 the kernel leaves an unused expert's gradient unwritten: pytorch issue 172439.
            unused = (self.sizes == 0)[:, None, None]
            transposed.register_hook(lambda gradient: gradient.masked_fill_(unused, 0))
        return F.grouped_mm(x.contiguous(), transposed, offs=self._ends)

    def add_weight_gradients(self, totals: Tensor, gradient: Tensor, x: Tensor) -> None:
        """Add to the float32 `totals` the gradient of `linear`'s weights, given that of its result.

        The grouped kernel cannot add, so it costs a further pass over all the weights. One product for each expert
        saves that pass, if the host knows the counts and the products are large.
        """
        large = len(x) * totals[0].numel() >= max(len(totals), _LEAST_LAUNCHES) * _WORTH_A_LAUNCH
        one_by_one = large and self._counts is not None
        if _suits_grouped_kernel(x, totals) and not one_by_one:
            products = F.grouped_mm(gradient.contiguous().T, x.contiguous(), offs=self._ends)
            _add_where_used(products, self.sizes, totals)
            return
        counts = self._host_counts()
        for total, own_gradient, own_x in zip(totals, gradient.split(counts), x.split(counts), strict=True):
            if len(own_x):
                kernels.add_product(total, own_gradient.T, own_x)

    def _host_counts(self) -> list[int]:
        if self._counts is None:
            if self.experts.is_meta:  # no values: an even spread has the same cost
                ends = np.linspace(0, len(self.experts), len(self.numbers) + 1, dtype=int)
                self._counts = np.diff(ends).tolist()
            else:
                self._counts = self.sizes.tolist()
        return self._counts


def _suits_grouped_kernel(x: Tensor, weights: Tensor) -> bool:
    aligned = not any(size % 8 for size in weights.shape[1:])  # it needs rows of 16-byte multiples
    return has_fast_kernels(x) and len(x) > 0 and aligned


@compiled
def _add_where_used(products: Tensor, sizes: Tensor, totals: Tensor) -> None:
    """An unused expert's product may be unwritten, as in `linear`."""
    totals += products.where(sizes[:, None, None] > 0, 0)
