"""What a model does around its layers, seen by running it at its real size with no layers and no weights."""

import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves, tree_map_only

from suite.hosted.stand_ins import hidden_states_of, passing_on, replaced_forwards

_LARGEST_TUPLE = 4
_TINY, _HUGE = 2.0**-20, 2.0**40  # logits that a soft cap leaves alone, and saturates at


@dataclass(frozen=True)
class Outline:
    """Weights are named as in the state dict. The table's, the head's and the layers' are in none of the sets."""

    before: set[str]  # used before the last layer: position tables, norms of the embeddings
    after: set[str]  # used after it: the final norm, a head's transform
    unused: set[str]  # by text: towers, projectors
    tuple_size: int  # of what a layer returns, or 0 for the bare hidden states
    scale_and_cap: tuple[float, float | None] | None  # of the logits; None if something else is done to them


def outline_of(model: Any, layers: nn.ModuleList) -> Outline:
    """Only the loop over the layers tells what they must return, so try each form until the loop accepts one."""
    errors = []
    for tuple_size in range(_LARGEST_TUPLE + 1):
        try:
            return _dry_run(model, layers, tuple_size)
        except (ValueError, TypeError, IndexError, AttributeError, RuntimeError) as error:
            errors.append(error)
    raise errors[0]


def _dry_run(model: Any, layers: nn.ModuleList, tuple_size: int) -> Outline:
    table, head = model.get_input_embeddings(), model.get_output_embeddings()
    watch = _Watch()
    before: set[int] = set()
    shapes = []
    raw = torch.linspace(-50, 50, len(head.weight), dtype=torch.float64)
    raw[:2] = torch.tensor([_TINY, _HUGE])

    def layer(*args: Any, **keywords: Any) -> Any:
        before.update(watch.used)
        watch.used.clear()
        shapes.append(hidden_states_of(args, keywords).shape)
        return passing_on(tuple_size)(*args, **keywords)

    def logits(hidden: Tensor) -> Tensor:
        if len(set(shapes)) != 1 or hidden.shape[:-1] != tokens.shape:
            raise ValueError("the hidden states change their shape between the layers, or before the head")
        return raw.repeat(*tokens.shape, 1)

    tokens = torch.tensor([[3, 4, 5]])
    with replaced_forwards({**dict.fromkeys(layers, layer), head: logits}), watch, torch.no_grad():
        final = model(input_ids=tokens, use_cache=False).logits[0, 0]

    elsewhere = set(map(id, [table.weight, *head.parameters(), *layers.state_dict(keep_vars=True).values()]))
    outer = {name: id(tensor) for name, tensor in model.state_dict(keep_vars=True).items()}
    outer = {name: identity for name, identity in outer.items() if identity not in elsewhere}
    return Outline(
        before={name for name, identity in outer.items() if identity in before},
        after={name for name, identity in outer.items() if identity in watch.used},
        unused={name for name, identity in outer.items() if identity not in before | watch.used},
        tuple_size=tuple_size,
        scale_and_cap=_fit(raw, final.double()),
    )


class _Watch(TorchFunctionMode):
    """Puts zeros that take no memory in the place of tensors on meta, and notes which of them are computed with."""

    def __init__(self) -> None:
        super().__init__()
        self.used: set[int] = set()

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        given = args, kwargs or {}
        args, kwargs = tree_map_only(Tensor, _zeros_for_meta, given)
        result = function(*args, **kwargs)
        if isinstance(result, Tensor):
            self.used.update(id(each) for each in tree_leaves(given) if isinstance(each, Tensor) and each.is_meta)
        return result


def _zeros_for_meta(tensor: Tensor) -> Tensor:
    if not tensor.is_meta:
        return tensor
    shape = tensor.shape if tensor.dim() == 1 else ()  # a vector may be written to, as LongRoPE's frequencies are
    return torch.zeros(shape, dtype=tensor.dtype, device="cpu").expand(tensor.shape)


def _fit(raw: Tensor, final: Tensor) -> tuple[float, float | None] | None:
    if final.shape != raw.shape:
        return None
    scale = float(final[0]) / _TINY
    if math.isclose(scale, 1, rel_tol=1e-6):
        scale = 1.0
    cap = float(final[1]) if final[1] < scale * _HUGE / 2 else None
    expected = cap * torch.tanh(scale * raw / cap) if cap else scale * raw
    return (scale, cap) if torch.allclose(final, expected, rtol=1e-5, atol=0) else None
