"""Reading and writing a model's safetensors files, a slice or a shard at a time."""

import json
import math
import os
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

import torch
from safetensors.torch import save_file
from torch import Tensor

from suite.common import heartbeat
from suite.common.errors import ConfigError
from suite.models.architecture import EMBEDDING, LM_HEAD, Shapes
from suite.models.hub import INDEX
from suite.weights.adapters import PEFT_PREFIX
from suite.weights.dealing import SHARD_BYTES
from suite.weights.pieces import Piece
from suite.weights.stored import StoredTensor, stored_tensors

ADAPTER_FILE = "adapter_model.safetensors"
_READ_ELEMENTS = 1 << 24  # at once, since dequantising takes several times their memory

Weights = Iterable[tuple[str, Tensor]]  # each of them whole, and in memory of its own


class WeightFiles:
    """Weights by name, whether saved by a language model, by its bare decoder or by PEFT."""

    embedding_name = EMBEDDING
    head_name = LM_HEAD

    def __init__(self, paths: Sequence[Path]) -> None:
        self.folder = paths[0].parent
        self._tensors = self._by_own_names(stored_tensors(paths))

    def _by_own_names(self, stored: dict[str, StoredTensor]) -> dict[str, StoredTensor]:
        bare = ("embed_tokens.", "layers.", "norm.")
        return {f"model.{name}" if name.startswith(bare) else name: tensor for name, tensor in stored.items()}

    def __contains__(self, name: str) -> bool:
        return name in self._tensors

    def __iter__(self) -> Iterator[str]:
        return iter(self._tensors)

    def check(self, shapes: Shapes) -> list[str]:
        """Refuse missing and misshapen weights. Return the names in the files that the model has no use for."""
        for name, shape in shapes.items():
            if name not in self:
                raise self._misfit(f"{name} is missing", shape)
            if (found := self._tensors[name].shape) != shape:
                raise self._misfit(f"{name} has the shape {list(found)}", shape)
        unused = self._tensors.keys() - {*shapes, self.head_name}
        return sorted(name for name in unused if not name.endswith("inv_freq"))

    def _misfit(self, problem: str, shape: tuple[int, ...]) -> ConfigError:
        return ConfigError(
            f"{self.folder}: {problem}, but config.json asks for {list(shape)}. "
            "The weights are incomplete or belong to another model."
        )

    def check_tied(self) -> None:
        """transformers would use a stored head that differs from the embedding, whatever config.json says."""
        if self.head_name not in self:
            return
        head, table = self._tensors[self.head_name], self._tensors[self.embedding_name]
        rows = range(min(256, head.shape[0], table.shape[0]))
        if not torch.equal(head.read(rows), table.read(rows)):
            problem = f"{self.folder}: `tie_word_embeddings` is true, but {self.head_name} differs from the embedding"
            raise ConfigError(f"{problem}. Set it to false in config.json.")

    def read(self, name: str) -> Tensor:
        return self._tensors[name].read()

    def load(self, pieces: Iterable[Piece]) -> None:
        """Read only the rectangles that this process holds."""
        for piece in pieces:
            source = self._tensors[piece.name]
            step = max(1, _READ_ELEMENTS // math.prod(source.shape[1:]))
            for first in range(0, len(piece.rows), step):
                heartbeat.beat()
                rows = piece.rows[first : first + step]
                piece.data[first : first + step].copy_(_rectangle(source, rows, piece.columns))

    def as_published(self, weights: Weights) -> Iterator[tuple[str, Tensor]]:
        """The model's weights, named and arranged as in these files."""
        return iter(weights)

    def published_name(self, name: str) -> str:
        return name

    def stored_together(self, names: Iterable[str]) -> list[list[str]]:
        """These weights, in the sets that `as_published` must get at once."""
        return [[name] for name in names]

    def untrained_shapes(self) -> Shapes:
        """Of what a saved model takes over from these files, by its keys there."""
        return {}

    def untrained(self, dtype: torch.dtype, keys: Iterable[str] | None = None) -> Iterator[tuple[str, Tensor]]:
        """Those tensors, or the ones with these `keys`. Only a quantised one is cast, to `dtype`."""
        return iter(())


def _rectangle(source: StoredTensor, rows: range, columns: range) -> Tensor:
    if len(source.shape) == 2:
        return source.read(rows, columns)
    whole_rows = source.read(rows) if source.shape else source.read()
    return whole_rows.reshape(len(rows), -1)[:, columns.start : columns.stop]


def write_adapter(folder: Path, weights: Weights) -> None:
    write_file(folder / ADAPTER_FILE, {PEFT_PREFIX + name: weight for name, weight in weights})


def write_weights(folder: Path, weights: Weights) -> None:
    """The host holds one shard at a time, and the first weight of the next."""
    shards: list[dict[str, int]] = []
    held: dict[str, Tensor] = {}
    used = 0

    def write_shard() -> None:
        write_file(folder / f"shard-{len(shards)}", held)
        shards.append({name: weight.nbytes for name, weight in held.items()})
        held.clear()

    for name, weight in weights:
        heartbeat.beat()
        if held and used + weight.nbytes > SHARD_BYTES:
            write_shard()
            used = 0
        held[name] = weight.contiguous()
        used += weight.nbytes
    write_shard()

    files = [shard_name(number, len(shards)) for number in range(len(shards))]  # only now is their number known
    for number, file in enumerate(files):
        (folder / f"shard-{number}").rename(folder / file)
    if len(shards) > 1:
        write_index(folder, dict(zip(files, shards, strict=True)))


def shard_name(number: int, count: int) -> str:
    return f"model-{number + 1:05}-of-{count:05}.safetensors" if count > 1 else "model.safetensors"


def write_index(folder: Path, sizes: dict[str, dict[str, int]]) -> None:
    """`sizes` has the bytes of each tensor, by file."""
    total = sum(sum(tensors.values()) for tensors in sizes.values())
    files = {name: file for file in sorted(sizes) for name in sizes[file]}
    (folder / INDEX).write_text(json.dumps({"metadata": {"total_size": total}, "weight_map": files}, indent=2))
    _flush(folder / INDEX)


def write_file(path: Path, weights: dict[str, Tensor]) -> None:
    save_file(weights, path, metadata={"format": "pt"})
    path.chmod(path.parent.stat().st_mode & 0o666)  # safetensors ignores the umask
    _flush(path)


def _flush(path: Path) -> None:
    with path.open("rb") as written:
        os.fsync(written.fileno())  # on this node, whose cache holds it
