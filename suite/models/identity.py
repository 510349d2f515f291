"""Telling models apart by their content, wherever they lie and however their weights are split into files."""

import hashlib
import json
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from suite.common.errors import ConfigError
from suite.models.hub import weight_files

# Stored identities depend on these four.
_SAMPLE_BYTES = 64 << 20  # of a whole model, shared evenly between its tensors
_SHORTEST_STRETCH = 16 << 10
_MOST_STRETCHES = 8
_IDLE_FIELDS = ("transformers_version", "_name_or_path", "use_cache", "dtype", "torch_dtype")

_READERS = 16
_Span = tuple[str, range]  # a tensor's name, type and shape as text, and its bytes in its file


@dataclass(frozen=True)
class ModelIdentity:
    weights: str
    config: str

    def difference(self, other: "ModelIdentity") -> str | None:
        if self.weights != other.weights:
            return "other weights"
        return "another config.json" if self.config != other.config else None


def identify_all(models: dict[str, Path]) -> dict[str, ModelIdentity]:
    identities = {folder: identify(folder) for folder in set(models.values())}
    return {part: identities[folder] for part, folder in models.items()}


def identify(folder: Path) -> ModelIdentity:
    """A tensor that is larger than its share of the sample is read in evenly spread stretches."""
    paths = weight_files(folder)
    with ThreadPoolExecutor(_READERS) as pool:
        spans = list(pool.map(_spans, paths))
        share = _SAMPLE_BYTES // max(1, sum(map(len, spans)))
        digests = [each for file in pool.map(partial(_digests, share=share), paths, spans) for each in file]
    fields = json.loads((folder / "config.json").read_bytes(), object_hook=_without_idle_fields)
    return ModelIdentity(
        weights=hashlib.sha256(b"".join(sorted(digests))).hexdigest(),
        config=hashlib.sha256(json.dumps(fields, sort_keys=True).encode()).hexdigest(),
    )


def _without_idle_fields(fields: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in fields.items() if name not in _IDLE_FIELDS}


def _spans(path: Path) -> list[_Span]:
    """From the header of a safetensors file, whose library does not tell where a tensor lies."""
    try:
        with path.open("rb") as file:
            length = min(int.from_bytes(file.read(8), "little"), 100_000_000)  # the format's limit
            header = json.loads(file.read(length))
        header.pop("__metadata__", None)
        return [
            (f"{name} {tensor['dtype']} {tensor['shape']}", range(*(8 + length + at for at in tensor["data_offsets"])))
            for name, tensor in header.items()
        ]
    except (OSError, ValueError, KeyError, TypeError, AttributeError) as error:
        raise ConfigError(f"cannot read {path} ({error}). Download or copy it again.") from None


def _digests(path: Path, spans: list[_Span], share: int) -> list[bytes]:
    count = min(max(1, share // _SHORTEST_STRETCH), _MOST_STRETCHES)
    digests = []
    with path.open("rb") as file:
        for title, span in spans:
            digest = hashlib.sha256(title.encode())
            for stretch in [span] if len(span) <= share else _spread(span, count, share // count):
                file.seek(stretch.start)
                digest.update(file.read(len(stretch)))
            digests.append(digest.digest())
    return digests


def _spread(span: range, count: int, length: int) -> list[range]:
    """The first is at the start and the last at the end, where an embedding table has its added tokens."""
    starts = [index * (len(span) - length) // max(1, count - 1) for index in range(count)]
    return [span[start : start + length] for start in starts]
