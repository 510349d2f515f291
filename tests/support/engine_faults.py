"""A probe that plants in a worker the fault that the variable HETSUITE_FAULT names."""

import os

from suite.device import kernels

VARIABLE = "HETSUITE_FAULT"


def install(folder):
    FAULTS[os.environ[VARIABLE]]()


def _miscount_the_window():
    original = kernels.attention
    kernels.attention = lambda q, k, v, segments, window, *more: original(q, k, v, segments, window + 1, *more)


def _keep_megatrons_functions():
    from suite.engine import megatron_fixes

    megatron_fixes.install = lambda: None


def _refuse_16_bit_routers():
    original = kernels.router_probabilities

    def checked(x, weight, model):
        assert model.float32_router
        return original(x, weight, model)

    kernels.router_probabilities = checked


FAULTS = {
    "wide window": _miscount_the_window,
    "unfixed Megatron": _keep_megatrons_functions,
    "no 16-bit router": _refuse_16_bit_routers,
}
