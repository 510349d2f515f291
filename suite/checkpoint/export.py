"""A checkpoint as a plain model: without resume state, and with LoRA merged. It runs on a CPU, a weight at a time."""

import itertools
import json
import shutil
from collections.abc import Iterator
from pathlib import Path

import torch
from torch import Tensor

from suite.hosted.model_files import open_weights
from suite.models.architecture import Shapes
from suite.models.families import read_architecture
from suite.models.hub import model_folder
from suite.weights.adapters import adapter_names
from suite.weights.files import ADAPTER_FILE, WeightFiles, write_weights
from suite.weights.folder import CRITIC, OPTIMIZER, RECORD, Description, describe_model


def export(checkpoint: Path, description: Description, folder: Path) -> None:
    """Fill the empty `folder`."""
    left_out = shutil.ignore_patterns(OPTIMIZER, CRITIC, RECORD, "adapter_*")
    shutil.copytree(checkpoint, folder, ignore=left_out, dirs_exist_ok=True)
    if not (checkpoint / ADAPTER_FILE).exists():
        return
    lora = json.loads((checkpoint / "adapter_config.json").read_bytes())
    source = model_folder(lora["base_model_name_or_path"])
    model = read_architecture(source, description.config_changes)
    shapes = model.shapes(description.head)
    base = open_weights(source, model)
    adapter = WeightFiles([checkpoint / ADAPTER_FILE])
    base.check({name: shape for name, shape in shapes.items() if name not in adapter})
    dtype = getattr(torch, description.dtype)
    merged = _merged(base, adapter, shapes, lora["lora_alpha"] / lora["r"])
    own_dtypes = {name: getattr(torch, own) for name, own in model.own_dtypes.items()}
    cast = ((name, weight.to(own_dtypes.get(name, dtype), copy=True)) for name, weight in merged)
    write_weights(folder, itertools.chain(base.as_published(cast), base.untrained(dtype)))
    describe_model(folder, source, description)


def _merged(base: WeightFiles, adapter: WeightFiles, shapes: Shapes, scale: float) -> Iterator[tuple[str, Tensor]]:
    for name in shapes:
        weight = (adapter if name in adapter else base).read(name)
        down, up = adapter_names(name.removesuffix(".weight"))
        if down in adapter:
            weight = torch.addmm(weight.float(), adapter.read(up).float(), adapter.read(down).float(), alpha=scale)
        yield name, weight
