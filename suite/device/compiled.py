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


class compiled(Generic[P, R]):
    """For a function whose first argument is a tensor, and which autograd does not go through.

    One kernel serves all sizes. If the compiler fails, the run goes on without it.
    """

    def __init__(self, function: Callable[P, R]) -> None:
        self.plain = function
        self.failed = False

    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> R:
        if not self.failed and isinstance(args[0], Tensor) and has_fast_kernels(args[0]):
            fused = _compile(self.plain, simulation.compiler)
            try:  # detached, or each mix of parameters and plain tensors would be compiled anew
                return fused(*(x.detach() if isinstance(x, Tensor) else x for x in args), **kwargs)
            except torch._dynamo.exc.TorchDynamoException as error:
                self.failed = True
                log.warning("%s could not be compiled: %s", self.plain.__name__, error)
                notify("A GPU kernel could not be compiled, so the run will be slower. The workers' logs say why.")
        return self.plain(*args, **kwargs)


@functools.cache
def _compile(function: Callable[..., Any], compiler: Callable[..., Any] | None) -> Callable[..., Any]:
    return compiler(function) if compiler else torch.compile(function, dynamic=True)
