"""The shapes of what pipeline stages send each other.

Megatron would send each shape ahead of its tensor, and the host would wait for the device to read it. But every stage
knows every microbatch's length, and without interleaving they arrive in order, forwards and backwards.
"""

from collections.abc import Sequence
from typing import Any

from megatron.core.pipeline_parallel.p2p_communication import P2PCommunicator

Shape = tuple[int, int, int]
_exchange_shapes = P2PCommunicator._communicate_shapes


def expect(config: Any, shapes: Sequence[Shape]) -> None:
    """Before each pass of the model that has this Megatron config: the hidden states of each microbatch."""
    config.expected_shapes = iter(shapes), iter(shapes)
    P2PCommunicator._communicate_shapes = _next_shapes


def _next_shapes(communicator: Any, to_next: Any, to_previous: Any, from_previous: bool, from_next: bool) -> Any:
    if not hasattr(communicator.config, "expected_shapes"):
        return _exchange_shapes(communicator, to_next, to_previous, from_previous, from_next)
    states, gradients = communicator.config.expected_shapes
    return next(states) if from_previous else None, next(gradients) if from_next else None
