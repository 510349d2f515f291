"""A checkpoint as a plain model: without resume state, and with LoRA merged. It runs on a CPU, a weight at a time."""

import itertools
import json
import shutil
import threading
from concurrent.futures import CancelledError
from pathlib import Path

import torch

from suite.common.errors import ConfigError
from suite.hosted.model_files import open_weights
from suite.models.families import read_architecture
from suite.models.hub import at_revision, model_folder
from suite.models.identity import ModelIdentity, identify
from suite.weights.adapter_file import AdapterFile, read_settings
from suite.weights.adapters import choose_adapters
from suite.weights.files import ADAPTER_FILE, Weights, write_weights
from suite.weights.folder import ONLY_TO_RESUME, Description, describe_model


def export(
    checkpoint: Path,
    description: Description,
    folder: Path,
    source: Path | None,
    trained_on: ModelIdentity | None,
    cancelled: threading.Event | None,
) -> None:
    """Fill the empty `folder`. Adapters are merged into `source`, or else into the model that they name."""
    left_out = shutil.ignore_patterns(*ONLY_TO_RESUME, "adapter_*")
    shutil.copytree(checkpoint, folder, ignore=left_out, dirs_exist_ok=True)
    if not (checkpoint / ADAPTER_FILE).exists():
        return
    lora = json.loads((checkpoint / "adapter_config.json").read_bytes())
    source = source or model_folder(at_revision(lora["base_model_name_or_path"], lora.get("revision")))
    if trained_on and (difference := trained_on.difference(identify(source))):
        problem = f"{source} has {difference} than the model that {checkpoint} was trained on"
        fix = "Put that back, or name its place in `base_model_name_or_path` of adapter_config.json."
        raise ConfigError(f"{problem}. {fix}")
    settings = read_settings(lora)
    model = read_architecture(source, description.config_changes, traced=settings.beyond_linears)
    adapters = choose_adapters(settings, model)
    assert adapters
    adapter = AdapterFile(checkpoint, adapters, description.head, model.hidden)
    shapes = model.shapes(description.head)
    base = open_weights(source, model)
    base.check({name: shape for name, shape in shapes.items() if name not in adapter.shapes})
    dtype = getattr(torch, description.dtype)
    own_dtypes = {name: getattr(torch, own) for name, own in model.own_dtypes.items()}
    merged = (
        (name, weight.to(own_dtypes.get(name, dtype), copy=True)) for name, weight in adapter.merged(base, shapes)
    )
    write_weights(folder, _until(cancelled, itertools.chain(base.as_published(merged), base.untrained(dtype))))
    describe_model(folder, source, description)


def _until(cancelled: threading.Event | None, weights: Weights) -> Weights:
    for weight in weights:
        if cancelled and cancelled.is_set():
            raise CancelledError
        yield weight
