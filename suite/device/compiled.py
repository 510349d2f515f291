"""Pointwise maths that a GPU runs as one compiled kernel, and anything else as it is written."""

import functools
import logging
from collections.abc import Callable
from typing import Any, Generic, ParamSpec, TypeVar

import torch
from torch import Tensor

from suite.common.notices import notify
from suite.device.device import has_fast_kernels, simulation

log = logging.getLogger(__name__)
P = ParamSpec("P")
R = TypeVar("R")

# The arguments of torch.compile. With `dynamic=True` no width would be known, so no 16-bit load could be a vector.
# The limit is on one function's variants: a norm has one for each width and stride of each model in the process.
OPTIONS: dict[str, Any] = {"dynamic": False, "recompile_limit": 64}
INDUCTOR_OPTIONS: dict[str, Any] = {
    # A norm's backward pass sums along rows and columns in one kernel. Inductor would choose anew as lengths change.
    "triton.mix_order_reduction_non_strict_mode": True,
    # Or a slice of wider rows, such as the keys of a joint projection, would be read one element at a time.
    # Each call still checks, and copies a tensor that is not aligned.
    "assume_aligned_inputs": True,
}


class compiled(Generic[P, R]):
    """For a function whose first argument is a tensor, and which autograd does not go through.

    One kernel serves every length of its tensors' first dimension, but for 0 and 1. The other dimensions, the strides
    and the scalars are built into the kernel, so they may take only a few values in a run. Pass tensors by position.
    One that is not laid out row by row is copied, so it cannot be changed in place. If the compiler fails, the run
    goes on without it.
    """

    def __init__(self, function: Callable[P, R]) -> None:
        self.plain = function
        self.failed = False

    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> R:
        if not self.failed and isinstance(args[0], Tensor) and has_fast_kernels(args[0]):
            fused = _compile(self.plain, simulation.compiler)
            try:
                return fused(*map(of_any_length, args), **kwargs)
            except torch._dynamo.exc.TorchDynamoException as error:
                self.failed = True
                log.warning("%s could not be compiled: %s", self.plain.__name__, error)
                notify("A GPU kernel could not be compiled, so the run will be slower. The workers' logs say why.")
        return self.plain(*args, **kwargs)


def of_any_length(argument: Any) -> Any:
    """Mark a tensor's first dimension as varying. The compiler drops the mark where it must equal a width."""
    if isinstance(argument, tuple):
        return tuple(map(of_any_length, argument))
    if not isinstance(argument, Tensor):
        return argument
    if argument.dim() > 1 and max(argument.stride()) > argument.stride(0):  # then a stride may follow the length
        argument = argument.flatten().view(argument.shape)
    detached = argument.detach()  # or each mix of parameters and plain tensors would be compiled anew
    if detached.dim():
        torch._dynamo.maybe_mark_dynamic(detached, 0)
    return detached


@functools.cache
def _compile(function: Callable[..., Any], compiler: Callable[..., Any] | None) -> Callable[..., Any]:
    kernel = with_known_strides(function)
    return compiler(kernel) if compiler else torch.compile(kernel, options=INDUCTOR_OPTIONS, **OPTIONS)


def with_known_strides(function: Callable[..., Any]) -> Callable[..., Any]:
    """For a slice of wider rows the compiler would let the rows' stride vary too, and so not know their alignment."""
    from torch.fx.experimental.symbolic_shapes import guard_scalar  # half a second, which a CPU need not spend

    def kernel(*args: Any, **kwargs: Any) -> Any:
        for x in args:
            if isinstance(x, Tensor) and x.dim() > 1:
                guard_scalar(x.stride(0))
        return function(*args, **kwargs)

    kernel.__name__ = function.__name__
    kernel.__code__ = kernel.__code__.replace(co_name=function.__name__)  # the compiler keeps its variants by code
    return kernel
