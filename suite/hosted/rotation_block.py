"""A lean version of the function with which attention rotates its queries and keys, in some ten kernels each way.

A family gets it only if both give the same numbers on a small probe.
"""

import functools
import inspect
import types
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from suite.device.rotation import rotate

_NAME = "apply_rotary_pos_emb"
Rotation = Callable[..., Any]


def host(model: nn.Module) -> None:
    for module in model.modules():
        own = inspect.unwrap(type(module).forward)
        if _NAME not in own.__code__.co_names or "forward" in vars(module):
            continue
        if lean := lean_rotation(own.__globals__.get(_NAME)):
            module.forward = types.MethodType(_with_globals(type(module).forward, {_NAME: lean}), module)


def _with_globals(function: Any, names: dict[str, Any]) -> Any:
    """A copy in which these names mean something else, also beneath its decorators."""
    scope, cells = function.__globals__ | names, function.__closure__
    if inner := getattr(function, "__wrapped__", None):
        changed = types.CellType(_with_globals(inner, names))
        scope, cells = function.__globals__, tuple(changed if cell.cell_contents is inner else cell for cell in cells)
    copy = types.FunctionType(function.__code__, scope, function.__name__, function.__defaults__, cells)
    copy.__kwdefaults__ = function.__kwdefaults__
    return functools.update_wrapper(copy, function)


@functools.cache
@torch.no_grad()
def lean_rotation(own: Rotation) -> Rotation | None:
    """Most families' tables have each frequency twice, and some once. They may cover only part of a head."""
    q, k, cos, sin = torch.randn(4, 1, 2, 3, 8, generator=torch.Generator().manual_seed(0), device="cpu")
    answers = []
    for width in (8, 4, 2):
        probe = q, k, cos[:, 0, :, :width], sin[:, 0, :, :width]
        try:
            answers.append((probe, torch.cat(own(*probe))))
        except Exception:  # it takes other arguments, or no tables of this width
            continue
    for repeats in (2, 1):
        lean = functools.partial(_rotate_both, own, repeats)
        if answers and all(_gives(lean, probe, want) for probe, want in answers):
            return lean
    return None


def _gives(lean: Rotation, probe: tuple[Tensor, ...], want: Tensor) -> bool:
    try:
        return torch.allclose(torch.cat(lean(*probe)), want, atol=1e-5)
    except RuntimeError:  # the shapes differ
        return False


def _rotate_both(
    own: Rotation, repeats: int, q: Tensor, k: Tensor, cos: Tensor, sin: Tensor, *more: Any, **named: Any
) -> Any:
    """q and k are [1, heads, tokens, dim], and the tables [1, tokens, width]. Any other call is the family's own."""
    is_one_row = all(x.dim() == 4 and cos.shape[:-1] == (len(x), x.size(2)) == (1, q.size(2)) for x in (q, k))
    if more or named or cos.requires_grad or not is_one_row:
        return own(q, k, cos, sin, *more, **named)
    tables = cos[0, :, None], sin[0, :, None]
    half = cos.size(-1) // repeats
    return tuple(rotate(x.squeeze(0).transpose(0, 1), *tables, half).transpose(0, 1)[None] for x in (q, k))
