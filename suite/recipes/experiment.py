"""Which changes to a config leave a run the same experiment, so that it may resume."""

from pathlib import Path
from typing import Any

from suite.config import sections
from suite.config.config import Config
from suite.config.data import DataSettings
from suite.config.placement import ROLES
from suite.errors import ConfigError

_FREE_SECTIONS = sections.RunSettings, sections.RuntimeSettings, sections.Layout, sections.PagingSettings
MAY_CHANGE = {
    *(key for section in _FREE_SECTIONS for key in section.model_fields),
    *sections.BatchSettings.model_fields,
    *DataSettings.harmless,
    *ROLES,
    *(
        "colocate_groups",
        "trust_remote_code",
        "merge_lora",
        "lr_decay_iters",
        "max_cache_tokens",
        "reward_workers",
        "reward_timeout",
    ),
    *("dataset", "val_dataset", "torch_dtype"),  # the rows and the precision are compared once they are known
} - {"seed", "global_batch_size", "metric_for_best_model", "greater_is_better"}


def experiment(config: Config) -> dict[str, Any]:
    values = {key: value for key, value in config.resolved().items() if key not in MAY_CHANGE}
    if "reward_funcs" in values:  # a project folder may move
        values["reward_funcs"] = [Path(spec).name for spec in values["reward_funcs"]]
    return values


def check_same(config: Config, stored: dict[str, Any], now: dict[str, Any]) -> None:
    """A key that only one side has was added or removed by another version or recipe, and is not compared."""
    if changed := [key for key in now if key in stored and stored[key] != now[key]]:
        changes = [
            "the rows of `dataset` differ" if key == "rows" else f"`{key}` was {stored[key]!r} and is {now[key]!r}"
            for key in changed
        ]
        raise ConfigError(
            f"{config.name}: {config.run.output_dir} holds checkpoints of another experiment: {'; '.join(changes)}. "
            "Undo the change to resume, or choose another `output_dir`."
        )
