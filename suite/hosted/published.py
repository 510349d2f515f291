"""A model's files in any of the forms that transformers reads, under the names that the suite gives its weights.

A weight has three names: its `key` in the files, its `target` in transformers' model, and the suite's own `name`
(stored_names.py). The last depends on the config alone, so that every process knows it without the files.
"""

import copy
import json
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers import core_model_loading as loading
from transformers.conversion_mapping import get_model_conversion_mapping

from suite.hosted.build import meta_model, read_config
from suite.hosted.stored_names import StoredWeight, stored_weights
from suite.models.architecture import SCORE_HEAD, Shapes
from suite.models.hub import weight_files
from suite.models.traced import TracedArchitecture
from suite.weights.files import WeightFiles, Weights
from suite.weights.stored import StoredTensor, as_slices


@dataclass(eq=False)
class _Group:
    """Tensors of the files that transformers turns into these tensors of its model."""

    targets: list[str]
    converter: Any  # None where one key is one target
    keys: dict[str, list[str]] = field(default_factory=lambda: defaultdict(list))  # by the pattern that they match

    @property
    def only_stacks(self) -> bool:
        stacking = (loading.MergeModulelist, loading.Concatenate)
        return not self.converter or all(isinstance(step, stacking) for step in self.converter.operations)

    def in_stacked_order(self) -> list[str]:
        """The first expert's gate and up, the second's gate and up, and so on."""
        patterns = self.converter.source_patterns if self.converter else self.keys
        return [key for keys in zip(*(self.keys[pattern] for pattern in patterns), strict=False) for key in keys]


class PublishedFiles(WeightFiles):
    def __init__(self, folder: Path, architecture: TracedArchitecture) -> None:
        self.embedding_name = architecture.embedding_name
        self.head_name = architecture.head_name
        self._model = meta_model(read_config(json.loads(architecture.config)), torch.float32)
        self._state = self._model.state_dict(keep_vars=True)
        self._weights = stored_weights(self._model)
        self._keys: dict[str, str] = {}  # of each weight that is one tensor of the files
        self._groups: dict[str, _Group] = {}  # of each other weight
        self._bare: set[str] = set()  # keys that a decoder saved without the language model around it
        self._spare: list[str] = []
        self._converted: dict[str, Tensor] = {}  # the targets of one group
        super().__init__(weight_files(folder))

    def _by_own_names(self, stored: dict[str, StoredTensor]) -> dict[str, StoredTensor]:
        self._stored = stored
        tensors = {SCORE_HEAD: stored[SCORE_HEAD]} if SCORE_HEAD in stored else {}
        for group in self._find_groups():
            for target in group.targets:
                tensors |= self._locate(group, target)
        self._add_tied(tensors)
        return tensors

    def _find_groups(self) -> list[_Group]:
        """As transformers' `convert_and_load_state_dict_in_model` matches keys, which it does not offer alone."""
        transforms = get_model_conversion_mapping(self._model)
        renamings = [each for each in transforms if isinstance(each, loading.WeightRenaming)]
        converters = [each for each in transforms if isinstance(each, loading.WeightConverter)]
        by_pattern = {pattern: each for each in converters for pattern in each.source_patterns}
        prefix = self._model.base_model_prefix
        groups: dict[str, _Group] = {}
        for key in sorted(self._stored, key=loading.dot_natural_key):
            target, pattern = loading.rename_source_key(key, renamings, converters, prefix, self._state)
            if target not in self._state and key in self._state:
                target, pattern = key, None
            if target not in self._state:
                self._spare.append(key)
                continue
            if target == f"{prefix}.{loading.rename_source_key(key, renamings, converters)[0]}":
                self._bare.add(key)
            converter = by_pattern.get(pattern)
            patterns = converter.target_patterns if converter else [target]
            targets = [target.replace(patterns[0], each) for each in patterns]
            groups.setdefault(target, _Group(targets, converter)).keys[pattern or key].append(key)
        self._model._weight_conversions = [each for each in transforms if each.was_used()]  # to be undone on saving
        return list(groups.values())

    def _locate(self, group: _Group, target: str) -> dict[str, StoredTensor]:
        weights, shape = self._weights[target], tuple(self._state[target].shape)
        keys = group.in_stacked_order()
        if group.converter and not (group.only_stacks and len(weights) > 1):
            whole: StoredTensor = _Converted(self, group, target, shape)
        elif group.converter or len(weights) == 1:
            if group.converter and len(keys) != len(weights):
                raise self._misfit(f"{target} is stored in {len(keys)} parts of {len(weights)}", shape)
            self._keys |= {weight.name: key for weight, key in zip(weights, keys, strict=False)}
            return {weight.name: self._stored[self._keys[weight.name]] for weight in weights}
        elif (whole := self._stored[keys[0]]).shape != shape:
            raise self._misfit(f"{keys[0]} has the shape {list(whole.shape)}", shape)
        self._groups |= {weight.name: group for weight in weights}
        return {weight.name: _Part(whole, weight) for weight in weights}

    def _add_tied(self, tensors: dict[str, StoredTensor]) -> None:
        """Files hold a tensor once, under any of the names that share it."""
        sharing = defaultdict(list)
        for target, tensor in self._state.items():
            sharing[id(tensor)].append([weight.name for weight in self._weights[target]])
        for lists in sharing.values():
            for names in zip(*lists, strict=False):
                if found := [tensors[name] for name in names if name in tensors]:
                    tensors |= {name: found[0] for name in names if name not in tensors}

    def converted(self, group: _Group, target: str) -> Tensor:
        """A transposed, permuted or divided weight is read whole, and transformers converts it."""
        if target not in self._converted:
            converter = copy.deepcopy(group.converter)
            for pattern, keys in group.keys.items():
                for key in keys:
                    converter.add_tensor(group.targets[0], key, pattern, self._stored[key].read)
            self._converted = converter.convert(group.targets[0], model=self._model, config=self._model.config)
        tensor = self._converted[target]
        tensor = tensor[0] if isinstance(tensor, list) else tensor
        if tensor.shape != self._state[target].shape:
            raise self._misfit(f"{target} has the shape {list(tensor.shape)}", tuple(self._state[target].shape))
        return tensor

    def as_published(self, weights: Weights) -> Iterator[tuple[str, Tensor]]:
        waiting: dict[_Group, dict[str, Tensor]] = defaultdict(dict)
        for name, weight in weights:
            if (group := self._groups.get(name)) is None:
                yield self.published_name(name), weight
                continue
            waiting[group][name] = weight
            if len(waiting[group]) == sum(len(self._weights[target]) for target in group.targets):
                yield from self._reassembled(group, waiting.pop(group))
        assert not waiting, "some of a stacked tensor's weights did not come"

    def _reassembled(self, group: _Group, parts: dict[str, Tensor]) -> Iterator[tuple[str, Tensor]]:
        whole = {}
        for target in group.targets:
            flat = torch.cat([parts.pop(weight.name).flatten() for weight in self._weights[target]])
            whole[target] = flat.view(self._state[target].shape)
        if group.converter:
            for key, tensor in loading.revert_weight_conversion(self._model, whole).items():
                yield key, tensor.clone(memory_format=torch.contiguous_format)
        else:
            yield self._in_language_model(group.in_stacked_order()[0]), whole[group.targets[0]]

    def published_name(self, name: str) -> str:
        return self._in_language_model(self._keys.get(name, name))

    def _in_language_model(self, key: str) -> str:
        return f"{self._model.base_model_prefix}.{key}" if key in self._bare else key

    def stored_together(self, names: Iterable[str]) -> list[list[str]]:
        together: dict[_Group | str, list[str]] = defaultdict(list)
        for name in names:
            together[self._groups.get(name, name)].append(name)
        return list(together.values())

    def untrained_shapes(self) -> Shapes:
        """Towers, projectors, heads that predict further tokens: all that the language model does not read."""
        kept = (key for key in self._spare if not key.startswith("score.") and not key.endswith("inv_freq"))
        return {key: self._stored[key].shape for key in kept}

    def untrained(self, dtype: torch.dtype, keys: Iterable[str] | None = None) -> Iterator[tuple[str, Tensor]]:
        for key in self.untrained_shapes() if keys is None else keys:
            tensor = self._stored[key].read()
            yield key, tensor.to(dtype) if self._stored[key].dequantized else tensor.clone()


class _Converted(StoredTensor):
    def __init__(self, files: PublishedFiles, group: _Group, target: str, shape: tuple[int, ...]) -> None:
        self._files = files
        self._group = group
        self._target = target
        self.shape = shape

    def _read(self, box: list[range]) -> Tensor:
        return self._files.converted(self._group, self._target)[as_slices(box)]


class _Part(StoredTensor):
    """One weight within a tensor that stacks several."""

    def __init__(self, whole: StoredTensor, weight: StoredWeight) -> None:
        self._whole = whole
        self._start = weight.start
        self.shape = weight.shape

    def _read(self, box: list[range]) -> Tensor:
        corner = map(int, np.unravel_index(self._start, self._whole.shape))
        within = [range(1)] * (len(self._whole.shape) - len(box)) + box
        moved = [range(at + stretch.start, at + stretch.stop) for at, stretch in zip(corner, within, strict=True)]
        return self._whole.read(*moved).reshape([len(stretch) for stretch in box])
