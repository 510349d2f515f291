"""Reading and writing safetensors files, a slice or a shard at a time."""

import json
import math
import os
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from suite.common import heartbeat
from suite.common.errors import ConfigError
from suite.models.architecture import EMBEDDING, LM_HEAD, Shapes
from suite.models.hub import INDEX
from suite.weights.adapters import PEFT_PREFIX
from suite.weights.pieces import Piece

ADAPTER_FILE = "adapter_model.safetensors"
SHARD_BYTES = 2 << 30


class WeightFiles:
    """Weights by name, whether saved by a language model, by its bare decoder or by PEFT."""

    def __init__(self, paths: Sequence[Path]) -> None:
        self.folder = paths[0].parent
        self._slices: dict[str, Any] = {}
        for path in paths:
            try:
                file = safe_open(path, framework="pt", device="cpu")
            except (OSError, SafetensorError) as error:
                raise ConfigError(f"cannot read {path} ({error}). Download or copy it again.") from None
            for key in file.keys():  # noqa: SIM118 - not a dict
                name = key.removeprefix(PEFT_PREFIX)
                bare = name.startswith(("embed_tokens.", "layers.", "norm."))
                self._slices["model." * bare + name] = file.get_slice(key)

    def __contains__(self, name: str) -> bool:
        return name in self._slices

    def check(self, shapes: Shapes) -> list[str]:
        """Refuse missing and misshapen weights. Return the names in the files that the model has no use for."""
        for name, shape in shapes.items():
            found = tuple(self._slices[name].get_shape()) if name in self else None
            if found != shape:
                problem = f"has the shape {list(found)}" if found else "is missing"
                raise ConfigError(
                    f"{self.folder}: {name} {problem}, but config.json asks for {list(shape)}. "
                    "The weights are incomplete or belong to another model."
                )
        return sorted(name for name in self._slices.keys() - {*shapes, LM_HEAD} if not name.endswith("inv_freq"))

    def check_tied(self) -> None:
        """transformers would use a stored head that differs from the embedding, whatever config.json says."""
        if LM_HEAD in self and not torch.equal(self._slices[LM_HEAD][:256], self._slices[EMBEDDING][:256]):
            problem = f"{self.folder}: `tie_word_embeddings` is true, but {LM_HEAD} differs from the embedding"
            raise ConfigError(f"{problem}. Set it to false in config.json.")

    def read(self, name: str) -> Tensor:
        return self._slices[name][:]

    def load(self, pieces: Iterable[Piece]) -> None:
        """Read only the rectangles that this process holds."""
        for piece in pieces:
            heartbeat.beat()
            source, rows = self._slices[piece.name], slice(piece.rows.start, piece.rows.stop)
            matrix = len(source.get_shape()) == 2
            piece.data.copy_(
                source[rows, piece.columns.start : piece.columns.stop]
                if matrix
                else source[rows].reshape(len(piece.rows), -1)
            )


def write_weights(
    folder: Path, shapes: Shapes, dtype: torch.dtype, stream: Iterable[tuple[str, int, Tensor]], adapter: bool = False
) -> None:
    """Write a stream that is in the order of `shapes`, holding one shard in host memory at a time."""
    sizes = {name: math.prod(shape) * dtype.itemsize for name, shape in shapes.items()}
    files = dict.fromkeys(shapes, ADAPTER_FILE) if adapter else _shard_files(sizes)
    last = {file: name for name, file in files.items()}
    held: dict[str, Tensor] = {}
    for name, first_row, rows in stream:
        if name not in held:
            held[name] = torch.empty(shapes[name], dtype=dtype, device="cpu")
        held[name].view(shapes[name][0], -1)[first_row : first_row + len(rows)].copy_(rows)
        if name == last[files[name]] and first_row + len(rows) == shapes[name][0]:
            named = {PEFT_PREFIX * adapter + key: held.pop(key) for key in list(held)}
            save_file(named, folder / files[name], metadata={"format": "pt"})
            named.clear()
            (folder / files[name]).chmod(folder.stat().st_mode & 0o666)  # safetensors ignores the umask
            with (folder / files[name]).open("rb") as written:
                os.fsync(written.fileno())  # on this node, whose cache holds it
    if len(last) > 1:
        index = {"metadata": {"total_size": sum(sizes.values())}, "weight_map": files}
        (folder / INDEX).write_text(json.dumps(index, indent=2))


def _shard_files(sizes: dict[str, int]) -> dict[str, str]:
    numbers, number, used = {}, 1, 0
    for name, size in sizes.items():
        if used and used + size > SHARD_BYTES:
            number, used = number + 1, 0
        numbers[name], used = number, used + size
    if number == 1:
        return dict.fromkeys(sizes, "model.safetensors")
    return {name: f"model-{shard:05}-of-{number:05}.safetensors" for name, shard in numbers.items()}
