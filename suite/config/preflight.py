"""The checks that need files beyond the config: quick ones, made before anything starts or queues."""

from collections.abc import Sequence
from pathlib import Path

from suite.config.config import Config
from suite.config.load import load_config
from suite.config.parallel import check_layout, nodes_for
from suite.config.sections import Layout
from suite.data.check import check_sources
from suite.errors import ConfigError
from suite.models.adapters import choose_adapters
from suite.models.architecture import Architecture
from suite.models.families import read_architecture
from suite.models.hub import config_folder
from suite.rewards.plugins import check_reward


def load_checked(path: Path, overrides: Sequence[str]) -> tuple[Config, Architecture]:
    config = load_config(path, overrides)
    return config, preflight(config)


def preflight(config: Config) -> Architecture:
    """Return the policy's architecture."""
    try:
        check_sources(config.data, config.algorithm.rows)
        for spec in config.rewards.reward_funcs if config.rewards else ():
            check_reward(spec)
        model = read_architecture(config_folder(config.model.model))
        choose_adapters(config.lora, model)
        _check_model(config, model)
        if config.reference_model:
            reference = read_architecture(config_folder(config.reference_model))
            _check_model(config, reference)
            if reference.vocab != model.vocab:
                problem = f"`ref_model` has {reference.vocab} tokens and `model` has {model.vocab}"
                raise ConfigError(f"{problem}. Choose a reference with the same vocabulary.")
    except ConfigError as error:
        raise ConfigError(f"{config.name}: {error}") from None
    return model


def _check_model(config: Config, model: Architecture) -> None:
    pool = config.pool("train")
    check_layout(config.layout, model, pool.gpus, pool.gpus // nodes_for(pool, Layout())[0])
