"""Lean versions of norms and gates. transformers' own keep float32 copies and every intermediate for backward.

A module gets a version only if both give the same numbers on a small probe. Any other module stays as it is.
"""

import copy
import functools
import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from suite.device.expert_gates import clamped_swiglu, weighted_swiglu
from suite.device.norm_and_gate import gated, rms_norm
from suite.hosted import rotation_block
from suite.hosted.expert_block import is_experts

Forward = Callable[..., Tensor]  # its first argument is the module
_FUSED_LINEARS = {"gate_up_proj", "down_proj"}
_SEPARATE_LINEARS = {"gate_proj", "up_proj", "down_proj"}


def host(model: nn.Module) -> None:
    for module in model.modules():
        if lean := lean_forward(module):
            module.forward = _bound(lean, module)
        if is_experts(module):
            vars(module)["lean_gate"] = lean_gate(module)
    rotation_block.host(model)


def _bound(lean: Forward, module: nn.Module) -> Callable[..., Tensor]:
    """A caller may also pass the module's arguments by their names."""
    names = list(inspect.signature(type(module).forward).parameters)[1:]
    return lambda *given, **named: lean(module, *given, *(named[name] for name in names[len(given) :]))


def lean_forward(module: Any) -> Forward | None:
    parameters = dict(module.named_parameters(recurse=False))
    weighted = {name for name, child in module.named_children() if next(child.parameters(), None) is not None}
    if list(module.buffers()):
        return None
    if not weighted and list(parameters) == ["weight"] and module.weight.dim() == 1 and _epsilon(module):
        return _lean_norm(module)
    if not parameters and weighted in (_FUSED_LINEARS, _SEPARATE_LINEARS):
        return _lean_mlp(module)
    return None


@torch.no_grad()
def lean_gate(experts: Any) -> Callable[[Tensor, Tensor], Tensor] | None:
    """It takes the rows' gates and ups, and their weights."""
    if not experts.has_gate:
        return None
    versions: list[Callable[[Tensor, Tensor], Tensor]] = [weighted_swiglu]
    if hasattr(experts, "limit") and hasattr(experts, "alpha"):
        versions.append(functools.partial(clamped_swiglu, limit=float(experts.limit), alpha=float(experts.alpha)))
    gate_up = _probes(64)[0, 0]
    try:
        want = experts._apply_gate(gate_up)
    except Exception:  # its activation has weights, or needs its real width
        return None
    weights = torch.ones(len(gate_up), 1, device="cpu")
    return next((version for version in versions if _is_close(version(gate_up, weights), want)), None)


def _epsilon(norm: Any) -> Any:
    return getattr(norm, "variance_epsilon", None) or getattr(norm, "eps", None)


def _norm(norm: Any, x: Tensor, *, zero_centred: bool = False) -> Tensor:
    if x.dtype != norm.weight.dtype:  # families differ in which of the two their result has
        return type(norm).forward(norm, x)
    return _normalized(x, norm.weight, _epsilon(norm), zero_centred)


def _gated_norm(norm: Any, x: Tensor, gate: Tensor) -> Tensor:
    return gated(gate, _normalized(x, norm.weight, _epsilon(norm))).to(x.dtype)


def _normalized(x: Tensor, weight: Tensor, eps: float, zero_centred: bool = False) -> Tensor:
    """In one shape, since each would be compiled anew."""
    return rms_norm(x.reshape(-1, 1, x.size(-1)), weight, eps, zero_centred).view(x.shape)


def _mlp(mlp: Any, x: Tensor, *, gelu: bool) -> Tensor:
    if hasattr(mlp, "gate_up_proj"):
        gate, up = mlp.gate_up_proj(x).chunk(2, dim=-1)
    else:
        gate, up = mlp.gate_proj(x), mlp.up_proj(x)
    return mlp.down_proj(gated(gate, up, gelu))


def _lean_norm(norm: Any) -> Forward | None:
    x, gate = _probes(len(norm.weight))
    twin = copy.copy(norm)
    twin._parameters = {"weight": torch.linspace(-2, 3, len(norm.weight), device="cpu")}
    if _takes(norm, 2):
        return _first_equal(twin, [_gated_norm], x, gate)
    return _first_equal(twin, [_norm, functools.partial(_norm, zero_centred=True)], x)


def _lean_mlp(mlp: Any) -> Forward | None:
    twin = copy.copy(mlp)
    linears = {
        "gate_proj": lambda x: x.flip(-1),
        "up_proj": lambda x: 3 * x,
        "gate_up_proj": lambda x: torch.cat([x.flip(-1), 3 * x], dim=-1),
        "down_proj": lambda x: x.roll(1, -1),
    }
    twin._modules = {name: linears.get(name, child) for name, child in mlp._modules.items()}
    return _first_equal(twin, [functools.partial(_mlp, gelu=gelu) for gelu in (False, True)], _probes(64)[0])


def _probes(width: int) -> Tensor:
    """Two inputs whose tokens range from so small that an epsilon shows to so large that a clamp does."""
    values = torch.randn(2, 1, 7, width, generator=torch.Generator().manual_seed(0), device="cpu") + 0.5
    return values * torch.logspace(-3, 3, 7, device="cpu")[:, None]


def _takes(module: nn.Module, count: int) -> bool:
    """Whether its forward pass has that many arguments, none of them optional."""
    arguments = inspect.signature(type(module).forward).parameters.values()
    required = [each for each in arguments if each.default is each.empty and each.kind is each.POSITIONAL_OR_KEYWORD]
    return len(required) == len(arguments) == count + 1


@torch.no_grad()
def _first_equal(twin: Any, versions: list[Forward], *inputs: Tensor) -> Forward | None:
    if not _takes(twin, len(inputs)):
        return None
    try:
        want = type(twin).forward(twin, *inputs)
    except Exception:  # it needs another shape, or more of its linears than their results
        return None
    return next((version for version in versions if _is_close(version(twin, *inputs), want)), None)


def _is_close(got: Tensor, want: Any) -> bool:
    if not isinstance(want, Tensor) or want.shape != got.shape or want.is_meta:
        return False
    return bool(((got - want).norm(dim=-1) <= 1e-5 * want.norm(dim=-1)).all())
