"""Which changes to a config leave a run the same experiment, so that it may resume."""

import re
from pathlib import Path
from typing import Any

from suite.common.errors import ConfigError
from suite.config import sections
from suite.config.config import Config
from suite.config.data import DataSettings
from suite.config.placement import ROLES
from suite.config.tracking import TrackingSettings
from suite.config.vllm import VllmSettings

_FREE_SECTIONS = sections.RunSettings, sections.RuntimeSettings, sections.Layout, sections.PagingSettings
MAY_CHANGE = {
    *(key for section in _FREE_SECTIONS for key in section.model_fields),
    *sections.BatchSettings.model_fields,
    *DataSettings.harmless,
    *TrackingSettings.model_fields,
    *VllmSettings.model_fields,
    *ROLES,
    *(
        "colocate_groups",
        "max_lag",
        "tool_timeout",
        "tool_workers",
        "trust_remote_code",
        "merge_lora",
        "moe_router_dtype",
        "lr_decay_iters",
        "max_cache_tokens",
        "reward_workers",
        "reward_timeout",
    ),
    *("dataset", "val_dataset", "torch_dtype"),  # the rows and the precision are compared once they are known
} - {"seed", "global_batch_size", "metric_for_best_model", "greater_is_better"}


def experiment(config: Config) -> dict[str, Any]:
    values = {key: value for key, value in config.resolved().items() if key not in MAY_CHANGE}
    return {key: _without_folders(key, value) for key, value in values.items()}


def _without_folders(key: str, value: Any) -> Any:
    """Plug-in files count by their names, since a project folder may move and `submit` copies them."""
    if isinstance(value, list):
        return [_without_folders(key, each) for each in value]
    is_plugin = isinstance(value, str) and re.fullmatch(r"/.*" if key == "chat_template" else r"/.*\.py(:\w+)?", value)
    return Path(value).name if is_plugin else value


def check_same(config: Config, stored: dict[str, Any], now: dict[str, Any]) -> None:
    """A key that only one side has was added or removed by another version or recipe, and is not compared."""
    if changed := [key for key in now if key in stored and _without_folders(key, stored[key]) != now[key]]:
        changes = [
            "the rows of `dataset` differ" if key == "rows" else f"`{key}` was {stored[key]!r} and is {now[key]!r}"
            for key in changed
        ]
        raise ConfigError(
            f"{config.name}: {config.run.output_dir} holds checkpoints of another experiment: {'; '.join(changes)}. "
            "Undo the change to resume, or choose another `output_dir`."
        )
