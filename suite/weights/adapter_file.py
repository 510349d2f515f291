"""Adapters as PEFT's two files have them, and merged into the base model's weights."""

import math
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from suite.config.sections import LoraSettings
from suite.models.architecture import Head, Shapes
from suite.models.held import HeldTensor
from suite.weights.adapters import Adapters, adapter_names
from suite.weights.files import ADAPTER_FILE, WeightFiles
from suite.weights.pieces import matrix_shape

NamedWeight = tuple[str, Tensor]


def as_peft(weights: Iterable[NamedWeight], adapters: Adapters, head: Head) -> Iterator[NamedWeight]:
    """From whole weights, named and shaped as in `Adapters.shapes`."""
    names, counts = _file_names(adapters, head), _expert_counts(adapters)
    for name, weight in weights:
        if name in counts:
            weight = weight.view(counts[name], -1, adapters.rank).permute(1, 2, 0).flatten(1).contiguous()
        first, *tied = names.get(name, [name])
        yield first, weight
        yield from ((other, weight.clone()) for other in tied)


class AdapterFile:
    """It reads back what `as_peft` wrote, by the names of `Adapters.shapes`."""

    def __init__(self, folder: Path, adapters: Adapters, head: Head, hidden: int) -> None:
        self.shapes = adapters.shapes(head, hidden)
        self._files = WeightFiles([folder / ADAPTER_FILE])
        self._adapters = adapters
        self._names = _file_names(adapters, head)
        self._counts = _expert_counts(adapters)
        empty = ((name, torch.empty(shape, device="meta")) for name, shape in self.shapes.items())
        self._files.check({name: tuple(weight.shape) for name, weight in as_peft(empty, adapters, head)})

    def read(self, name: str) -> Tensor:
        weight = self._files.read(self._names.get(name, [name])[0])
        if name in self._counts:
            weight = weight.view(-1, self._adapters.rank, self._counts[name]).permute(2, 0, 1)
        return weight.reshape(self.shapes[name])

    def matrix(self, name: str) -> Tensor:
        return self.read(name).reshape(matrix_shape(self.shapes[name]))

    def merged(self, base: WeightFiles, shapes: Shapes) -> Iterator[NamedWeight]:
        """Each of the base model's weights, in turn, as training has left it."""
        places = {}
        for target, held in (self._adapters.linears | self._adapters.experts).items():
            start = 0
            for name in held.stored:
                places[name] = target, held, start
                start += math.prod(shapes[name])
        factors: dict[str, list[Tensor]] = {}
        for name in shapes:
            weight = self.read(name) if name in self.shapes else base.read(name)
            if name in places:
                target, held, start = places[name]
                if target not in factors:  # an expert's weights may lie in turn with those of another target
                    factors = {each: factors[each] for each in list(factors)[-1:]}
                    factors[target] = [self.read(factor).float() for factor in adapter_names(target)]
                weight = self._add_update(weight.float(), held, start, *factors[target])
            yield name, weight

    def _add_update(self, weight: Tensor, held: HeldTensor, start: int, down: Tensor, up: Tensor) -> Tensor:
        """`weight` is the stretch of the flattened tensor `held` from `start` on."""
        rank, scale = self._adapters.rank, self._adapters.scale
        outputs, inputs = held.sizes
        if weight.shape == held.shape == (outputs, inputs) and not held.transposed:
            return torch.addmm(weight, up, down, alpha=scale)
        size = outputs * inputs
        experts = slice(start // size, math.ceil((start + weight.numel()) / size))
        update = up.view(-1, outputs, rank)[experts] @ down.view(-1, rank, inputs)[experts]
        update = (update.mT if held.transposed else update).flatten()
        return weight.add(update.narrow(0, start % size, weight.numel()).view_as(weight), alpha=scale)


def read_settings(fields: dict[str, Any]) -> LoraSettings:
    """Of an adapter_config.json that a run has written."""
    return LoraSettings(
        tuner_type="lora",
        lora_rank=fields["r"],
        lora_alpha=fields["lora_alpha"],
        target_modules=tuple(fields["target_modules"]),
        target_parameters=tuple(fields.get("target_parameters") or ()),
        modules_to_save=tuple(module for module in fields.get("modules_to_save") or () if module != "score"),
    )


def _file_names(adapters: Adapters, head: Head) -> dict[str, list[str]]:
    """Where they differ from the suite's. PEFT wraps a module once for each adapted weight, the first innermost."""
    names: dict[str, list[str]] = {}
    wrappers: dict[str, str] = {}
    for target in reversed(adapters.experts):
        module = target.rpartition(".")[0]
        wrappers[module] = f"{wrappers[module]}.base_layer" if module in wrappers else module
        for ours, theirs in zip(adapter_names(target), adapter_names(wrappers[module]), strict=True):
            names[ours] = [theirs]
    for name, held in adapters.saved_with(head).items():
        names.setdefault(held.stored[0], []).append(name)
    return names


def _expert_counts(adapters: Adapters) -> dict[str, int]:
    """By the name of each B of stacked experts. PEFT interleaves their columns: [outputs, rank x experts]."""
    return {adapter_names(target)[1]: held.shape[0] for target, held in adapters.experts.items()}
