"""Where the weights of a model's files lie in transformers' tensors, which rename and stack them."""

import collections
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from transformers.core_model_loading import revert_weight_conversion

from suite.weights.pieces import Piece, matrix_shape


class StoredWeight(NamedTuple):
    name: str  # in the files
    shape: tuple[int, ...]
    start: int  # its first element in the flattened tensor


class TensorShare(NamedTuple):
    """What one rank holds of a tensor: these stretches of one dimension, in turn. Columns are one stretch."""

    dim: int
    stretches: list[range]


def stored_weights(model: Any) -> dict[str, list[StoredWeight]]:
    """For each tensor of a whole meta model, by its name there: what `save_pretrained` would make of it.

    A tensor that is not stored as contiguous stretches keeps its own name, which transformers also reads.
    """
    tensors = {name: torch.empty_like(tensor, device="meta") for name, tensor in model.state_dict().items()}
    owners = {tensor.untyped_storage()._cdata: name for name, tensor in tensors.items()}
    with _NoCopies():
        stored = revert_weight_conversion(model, dict(tensors))
    found = collections.defaultdict(list)
    for name, view in stored.items():
        if (owner := owners.get(view.untyped_storage()._cdata)) and view.is_contiguous():
            found[owner].append(StoredWeight(name, tuple(view.shape), int(view.storage_offset())))
    return {
        name: sorted(found[name], key=lambda weight: weight.start)
        if sum(math.prod(weight.shape) for weight in found[name]) == tensor.numel()
        else [StoredWeight(name, tuple(tensor.shape), 0)]
        for name, tensor in tensors.items()
    }


class _NoCopies(TorchFunctionMode):
    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return args[0] if function in (Tensor.contiguous, Tensor.clone) else function(*args, **kwargs or {})


def pieces_of(
    tensor: Tensor, stored: list[StoredWeight], share: TensorShare | None = None, **marks: Any
) -> Iterator[Piece]:
    """`marks` are the pieces' `duplicate` and `replica`."""
    if share and share.dim == 1:
        start = 0
        for weight in stored:
            yield Piece(weight.name, range(weight.shape[0]), share.stretches[0], tensor, start, **marks)
            start += weight.shape[0] * len(share.stretches[0])
        return
    width, start = math.prod(tensor.shape[1:]), 0
    held = (
        [range(rows.start * width, rows.stop * width) for rows in share.stretches] if share else [range(tensor.numel())]
    )
    for span in held:
        for weight in stored:
            height, columns = matrix_shape(weight.shape)
            first, stop = max(span.start, weight.start), min(span.stop, weight.start + height * columns)
            if first < stop:
                rows = range((first - weight.start) // columns, (stop - weight.start) // columns)
                yield Piece(weight.name, rows, range(columns), tensor, start + first - span.start, **marks)
        start += len(span)
