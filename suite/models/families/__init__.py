"""One file per model family. Each turns the fields of config.json into an Architecture."""

import json
from dataclasses import replace
from pathlib import Path

from suite.common.errors import ConfigError
from suite.models.architecture import Architecture
from suite.models.families import llama, mistral, mixtral, qwen2, qwen3, qwen3_moe
from suite.models.fields import Fields
from suite.models.traced import traced_architecture

FAMILIES = {
    "llama": llama.read,
    "mistral": mistral.read,
    "mixtral": mixtral.read,
    "qwen2": qwen2.read,
    "qwen3": qwen3.read,
    "qwen3_moe": qwen3_moe.read,
}


def read_architecture(folder: Path) -> Architecture:
    path = folder / "config.json"
    try:
        return _architecture(json.loads(path.read_bytes()))
    except ConfigError as error:
        raise ConfigError(f"{path}: {error}") from None
    except KeyError as error:
        raise ConfigError(f"{path}: the field {error} is missing. Repair the file.") from None
    except (OSError, ValueError, TypeError, AttributeError) as error:
        raise ConfigError(f"{path} is not a model's config ({error}). Download the model again.") from None


def _architecture(fields: Fields) -> Architecture:
    kind, classes = fields.get("model_type"), fields.get("architectures") or []
    if kind in FAMILIES:
        model = FAMILIES[kind](fields)
        known = {model.family + suffix for suffix in ("ForCausalLM", "ForSequenceClassification", "Model")}
        if known.issuperset(classes):
            return replace(model, classifier=f"{model.family}ForSequenceClassification" in classes)
    return traced_architecture(fields)
