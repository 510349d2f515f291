"""Reading a model's Architecture. Six families have a hand-written fast path, one file each; the rest are traced."""

import contextlib
import json
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from suite.common.errors import ConfigError
from suite.models.architecture import Architecture
from suite.models.families import llama, mistral, mixtral, qwen2, qwen3, qwen3_moe
from suite.models.fields import Fields, NotHandWritten
from suite.models.quantization import without_quantization
from suite.models.tower import with_tower
from suite.models.trace_cache import traced_architecture

FAMILIES = {
    "llama": llama.read,
    "mistral": mistral.read,
    "mixtral": mixtral.read,
    "qwen2": qwen2.read,
    "qwen3": qwen3.read,
    "qwen3_moe": qwen3_moe.read,
}


def read_architecture(folder: Path, changes: Fields | None = None, traced: bool = False) -> Architecture:
    """Of the folder's config.json with `changes`. A run's models come from `config.architectures.run_architecture`."""
    with reading_config(folder) as stored:
        fields = without_quantization(stored | (changes or {}))
        model = None if traced else _hand_written(fields)
    try:
        return model or traced_architecture(with_tower(fields, folder))
    except ConfigError as error:
        raise ConfigError(f"{folder / 'config.json'}: {error}") from None


@contextlib.contextmanager
def reading_config(folder: Path) -> Iterator[Fields]:
    """The fields of config.json. What goes wrong in the block is reported as a fault of that file."""
    path = folder / "config.json"
    try:
        yield json.loads(path.read_bytes())
    except ConfigError as error:
        raise ConfigError(f"{path}: {error}") from None
    except KeyError as error:
        raise ConfigError(f"{path}: the field {error} is missing. Repair the file.") from None
    except (OSError, ValueError, TypeError, AttributeError) as error:
        raise ConfigError(f"{path} is not a model's config ({error}). Download the model again.") from None


def _hand_written(fields: Fields) -> Architecture | None:
    kind, classes = fields.get("model_type"), fields.get("architectures") or []
    if kind not in FAMILIES:
        return None
    try:
        model = FAMILIES[kind](fields)
    except NotHandWritten:
        return None
    known = {model.family + suffix for suffix in ("ForCausalLM", "ForSequenceClassification", "Model")}
    if not known.issuperset(classes):
        return None
    return replace(model, classifier=f"{model.family}ForSequenceClassification" in classes)
