"""The architecture of a model that runs on transformers' own layers. It is traced once, in a child process."""

import hashlib
import importlib.metadata
import json
import math
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec

from suite.common.errors import ConfigError
from suite.common.scratch import node_cache
from suite.models.architecture import SCORE_HEAD, Architecture, Head, Shapes


@dataclass(frozen=True, kw_only=True)
class TracedArchitecture(Architecture):
    config: str  # config.json's fields, as JSON
    weights: Shapes  # of the causal language model, as its files name them
    linears: list[dict[str, tuple[int, int]]]  # for each layer

    def projections(self, layer: int) -> dict[str, tuple[int, int]]:
        return self.linears[layer]

    def shapes(self, head: Head = "lm") -> Shapes:
        shapes = dict(self.weights)
        if head != "lm" or self.tied:
            del shapes[self.head_name]
        return shapes | ({SCORE_HEAD: (1, self.hidden)} if head == "score" else {})

    @property
    def parameters(self) -> int:
        return sum(map(math.prod, self.shapes().values()))


def traced_architecture(fields: dict[str, Any]) -> TracedArchitecture:
    text = json.dumps(fields, sort_keys=True)
    key = hashlib.sha256(f"{importlib.metadata.version('transformers')} {text}".encode()).hexdigest()
    path = node_cache() / f"model-{key[:32]}.json"
    if not path.exists():
        with tempfile.TemporaryDirectory(dir=path.parent) as folder:
            command = [sys.executable, "-P", "-m", "suite.hosted.trace", f"{folder}/traced"]
            done = subprocess.run(command, input=text, capture_output=True, text=True)
            if done.returncode:
                raise ConfigError(f"transformers cannot build this model: {done.stderr.splitlines()[-1]}")
            Path(folder, "traced").replace(path)
    return msgspec.json.decode(path.read_bytes(), type=TracedArchitecture)
