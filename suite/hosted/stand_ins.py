"""Running part of a model's own forward pass: what takes the place of the rest, and how the pass is left early."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

from torch import Tensor, nn

Forward = Callable[..., Any]


class _Left(BaseException):
    """Ends the model's forward pass early, with the hidden states."""


class StandIn(nn.Module):
    """It owns no weights, but answers for the module that it replaces, since some models look at their layers."""

    def __init__(self, replaced: nn.Module, forward: Forward) -> None:
        super().__init__()
        self.forward = forward
        self._replaced = [replaced]  # in a list, so that it is no submodule

    def __getattr__(self, name: str) -> Any:
        if name == "_replaced":
            raise AttributeError(name)
        return getattr(self._replaced[0], name)


def hidden_states_of(args: tuple[Any, ...], keywords: dict[str, Any]) -> Tensor:
    """Among a layer's arguments."""
    return args[0] if args else keywords["hidden_states"]


def with_hidden_states(hidden: Tensor, args: tuple[Any, ...], keywords: dict[str, Any]) -> tuple[Any, Any]:
    """A layer's arguments, with these hidden states in the shape of the ones that it was given."""
    hidden = hidden.reshape(hidden_states_of(args, keywords).shape)
    if args:
        return (hidden, *args[1:]), keywords
    return args, keywords | {"hidden_states": hidden}


def passing_on(tuple_size: int) -> Forward:
    """A layer that does nothing. It returns a tuple of this size, or for 0 the bare hidden states."""

    def forward(*args: Any, **keywords: Any) -> Any:
        hidden = hidden_states_of(args, keywords)
        return (hidden, *[None] * (tuple_size - 1)) if tuple_size else hidden

    return forward


def leave(*args: Any, **keywords: Any) -> Tensor:
    raise _Left(hidden_states_of(args, keywords))


def run_until_left(model: Forward, **keywords: Any) -> Tensor:
    """The hidden states that `leave` was given."""
    try:
        model(**keywords)
    except _Left as left:
        return left.args[0]
    raise RuntimeError("the forward pass never called the head")


@contextlib.contextmanager
def replaced_forwards(forwards: dict[nn.Module, Forward]) -> Iterator[None]:
    for module, forward in forwards.items():
        module.forward = forward
    try:
        yield
    finally:
        for module in forwards:
            del module.forward
