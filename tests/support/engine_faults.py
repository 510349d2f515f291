"""A probe that plants in a worker the fault that the variable HETSUITE_FAULT names."""

import os

from suite.device import kernels
from suite.device.copies import Copies

VARIABLE = "HETSUITE_FAULT"


def install(folder):
    FAULTS[os.environ[VARIABLE]]()


def _miscount_the_window():
    original = kernels.attention
    kernels.attention = lambda q, k, v, segments, window, *more: original(q, k, v, segments, window + 1, *more)


def _add_copies_by_atomics():
    def add(copies, rows):
        return rows.new_zeros(copies._originals, *rows.shape[1:]).index_add_(0, copies.index, rows)

    Copies._sum = add


def _refuse_16_bit_routers():
    original = kernels.router_logits

    def checked(x, weight, model):
        assert model.float32_router
        return original(x, weight, model)

    kernels.router_logits = checked


FAULTS = {
    "wide window": _miscount_the_window,
    "atomic sums": _add_copies_by_atomics,
    "no 16-bit router": _refuse_16_bit_routers,
}
