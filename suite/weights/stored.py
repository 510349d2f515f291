"""The tensors in safetensors files, to be read a slice at a time. FP8 and MXFP4 ones come out as float32."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from suite.common.errors import ConfigError
from suite.models.quantization import scale_block
from suite.weights.adapters import PEFT_PREFIX

_FP4_MAGNITUDES = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)  # by a code's lower three bits; the fourth is the sign
_MX_BLOCK = 32
_ACTIVATION_SCALES = ("input_scale", "input_scale_ub", "activation_scale", "output_scale", ".k_scale", ".v_scale")


class StoredTensor:
    shape: tuple[int, ...]
    dequantized = False

    def read(self, *leading: range) -> Tensor:
        """These stretches of the first dimensions, and all of the others."""
        return self._read([*leading, *map(range, self.shape[len(leading) :])])

    def _read(self, box: list[range]) -> Tensor:
        raise NotImplementedError


class _Plain(StoredTensor):
    def __init__(self, source: Any) -> None:
        self._source = source
        self.shape = tuple(source.get_shape())
        self.dtype: str = source.get_dtype()

    def _read(self, box: list[range]) -> Tensor:
        return self._source[as_slices(box) or ...]


class _Scaled(StoredTensor):
    """FP8 values, or pairs of FP4 ones, with a scale for each block. A block may be a row, or the whole tensor."""

    dequantized = True

    def __init__(self, name: str, values: _Plain, scales: _Plain, block: list[int] | None) -> None:
        self._values = values
        self._scales = scales
        self._pairs = values.dtype == "I8"
        self.shape = (*values.shape[:-1], 2 * values.shape[-1]) if self._pairs else values.shape
        self._grid = scales.shape + (1,) * (len(self.shape) - len(scales.shape))
        self._block = [size // count for size, count in zip(self.shape, self._grid, strict=False)]
        stated_grid = tuple(-(-size // step) for size, step in zip(self.shape[-2:], block or (), strict=False))
        if block and stated_grid == self._grid[-2:]:
            self._block[-2:] = block  # the last block of each dimension may be short
        elif any(size % count for size, count in zip(self.shape, self._grid, strict=False)):
            problem = f"{name} has the shape {list(self.shape)}, which its scales of {list(scales.shape)} do not fit"
            raise ConfigError(f"{problem}. Check `weight_block_size` in config.json.")

    def _read(self, box: list[range]) -> Tensor:
        if self._pairs:
            values = _from_fp4(self._values.read(*box[:-1]))[..., box[-1].start : box[-1].stop]
        else:
            values = self._values.read(*box).float()
        scales = _as_factors(self._scales.read()).reshape(self._grid)
        for dim, stretch in enumerate(box):
            scales = scales.index_select(dim, torch.arange(stretch.start, stretch.stop) // self._block[dim])
        return values * scales


class _Mxfp4(StoredTensor):
    """[experts, inputs, outputs], stored as [experts, outputs, blocks of inputs, 16 bytes]."""

    dequantized = True

    def __init__(self, blocks: _Plain, scales: _Plain) -> None:
        self._blocks = blocks
        self._scales = scales
        experts, outputs, count = scales.shape
        self.shape = (experts, count * _MX_BLOCK, outputs)

    def _read(self, box: list[range]) -> Tensor:
        experts, inputs, outputs = box
        factors = _as_factors(self._scales.read(experts, outputs))
        values = _from_fp4(self._blocks.read(experts, outputs)) * factors[..., None]
        return values.flatten(2)[..., inputs.start : inputs.stop].mT


def stored_tensors(paths: Sequence[Path]) -> dict[str, StoredTensor]:
    """By their names in the files, less PEFT's prefix. A quantised weight and its scales count as one tensor."""
    plain: dict[str, _Plain] = {}
    for path in paths:
        try:
            file = safe_open(path, framework="pt", device="cpu")
        except (OSError, SafetensorError) as error:
            raise ConfigError(f"cannot read {path} ({error}). Download or copy it again.") from None
        plain |= {key.removeprefix(PEFT_PREFIX): _Plain(file.get_slice(key)) for key in file.keys()}  # noqa: SIM118
    config = paths[0].with_name("config.json")
    return _dequantizing(plain, scale_block(json.loads(config.read_bytes())) if config.exists() else None)


def as_slices(box: list[range]) -> tuple[slice, ...]:
    return tuple(slice(stretch.start, stretch.stop) for stretch in box)


def _dequantizing(plain: dict[str, _Plain], block: list[int] | None) -> dict[str, StoredTensor]:
    tensors: dict[str, StoredTensor] = dict(plain)
    for name, tensor in plain.items():
        stem = name.removesuffix("_blocks")
        if stem != name and tensor.dtype == "U8" and f"{stem}_scales" in plain:
            tensors[stem] = _Mxfp4(tensor, plain[f"{stem}_scales"])
            del tensors[name], tensors[f"{stem}_scales"]
        elif tensor.dtype in ("F8_E4M3", "F8_E5M2", "I8"):
            candidates = (f"{name}_scale_inv", f"{name}_scale", f"{name.removesuffix('.weight')}.scale")
            if scales := next((each for each in candidates if each in plain), None):
                tensors[name] = _Scaled(name, tensor, plain[scales], block)
                del tensors[scales]
            elif tensor.dtype != "I8":
                raise ConfigError(f"{name} is in FP8, but the files have no {candidates[0]}. Download the model again.")
    if any(tensor.dequantized for tensor in tensors.values()):
        return {name: tensor for name, tensor in tensors.items() if not name.endswith(_ACTIVATION_SCALES)}
    return tensors


def _from_fp4(pairs: Tensor) -> Tensor:
    """Each byte holds two values, the first in its lower half."""
    magnitudes = torch.tensor(_FP4_MAGNITUDES)
    pairs = pairs.view(torch.uint8)
    codes = torch.stack([pairs & 15, pairs >> 4], dim=-1).flatten(-2)
    return torch.cat([magnitudes, -magnitudes])[codes.int()]


def _as_factors(scales: Tensor) -> Tensor:
    """A scale of one byte is an exponent."""
    return (scales.float() - 127).exp2() if scales.dtype == torch.uint8 else scales.float()
