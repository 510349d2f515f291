"""A run's models as its keys make them. Whatever builds, counts or saves one of them reads it here."""

from dataclasses import replace
from pathlib import Path

from suite.common.errors import ConfigError
from suite.config.config import Config
from suite.models.architecture import Architecture
from suite.models.families import read_architecture, reading_config
from suite.models.fields import Fields
from suite.models.rope_scaling import rope_changes
from suite.models.traced import TracedArchitecture


def run_architecture(config: Config, folder: Path | str) -> Architecture:
    settings, folder = config.model, Path(folder)
    changes = config_changes(config, folder)
    traced = settings.model_impl == "transformers" or config.lora.beyond_linears
    model = read_architecture(folder, changes, traced)
    scaling = settings.rope_scaling
    if scaling and isinstance(model, TracedArchitecture) and scaling["rope_type"] not in model.rope_types:
        raise ConfigError(f"`rope_scaling` has no effect on {folder}, whose layers do not read it. Remove it.")
    if model.tower:
        tower = replace(
            model.tower, folder=str(folder), processor_kwargs=config.data.processor_kwargs, frozen=settings.frozen_parts
        )
        model = replace(model, tower=tower)
    return model.with_router_dtype(settings.moe_router_dtype)


def config_changes(config: Config, folder: Path) -> Fields:
    """The top-level fields of the model's config.json that the run replaces."""
    if not config.model.rope_scaling:
        return {}
    with reading_config(folder) as fields:
        return rope_changes(fields, config.model.rope_scaling, config.model.max_model_len)
