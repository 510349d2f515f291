"""Which changes to a config leave a run the same experiment, so that it may resume."""

import re
from pathlib import Path
from typing import Any

from suite.common.errors import ConfigError
from suite.config.config import Config
from suite.config.settings import Mark

MODEL_KEYS = {  # by the model's part in a run
    "policy": "model",
    "reference": "ref_model",
    "critic": "critic_model",
    "teacher": "teacher_model",
    "reward": "reward_model",
    "judge": "judge.model",
}
NAMING_MODELS = {*MODEL_KEYS.values(), "teacher_models"}


def model_key(part: str) -> str:
    return MODEL_KEYS.get(part) or f"teachers.{part.partition('.')[2]}.model"


def experiment(config: Config) -> dict[str, Any]:
    """The keys that a checkpoint records, and that must stay the same. Hardware and Slurm keys are not among them."""
    record: dict[str, Any] = {}
    for section in config.sections.values():
        free = section.keys_marked(Mark.MAY_CHANGE, Mark.COMPARED_WHEN_KNOWN)
        record |= section.model_dump(mode="json", exclude=free)
    return _by_file_names(config, record)


def rates(config: Config) -> dict[str, Any]:
    """The part of the experiment that may change once the run has diverged."""
    optimizer_keys = type(config.optimizer).model_fields
    return {key: value for key, value in experiment(config).items() if key in optimizer_keys or key.endswith("_lr")}


def noted_settings(config: Config) -> dict[str, Any]:
    noted: dict[str, Any] = {}
    for section in config.sections.values():
        noted |= section.model_dump(mode="json", include=section.keys_marked(Mark.NOTED))
    if config.sampling:
        noted["rollout_importance_sampling_mode"] = config.correction  # its default follows from those
    return noted


def _by_file_names(config: Config, record: dict[str, Any]) -> dict[str, Any]:
    """Users' files count by their names, since a project folder may move and `submit` copies them."""
    paths: set[str] = set()
    for section in config.sections.values():
        paths.update(section.keys_marked(Mark.NAMES_FILE), section.code_keys())
    return {key: _without_folders(value) if key in paths else value for key, value in record.items()}


def _without_folders(value: Any) -> Any:
    if isinstance(value, list):
        return [_without_folders(each) for each in value]
    if isinstance(value, dict):
        return {name: _without_folders(each) for name, each in value.items()}
    return Path(value).name if isinstance(value, str) and value.startswith("/") else value


def check_same(config: Config, stored: dict[str, Any], now: dict[str, Any]) -> None:
    """A key that only one side has was added or removed by another version or recipe, and is not compared."""
    stored = _by_file_names(config, stored)
    changes = [
        "the rows of `dataset` differ" if key == "rows" else f"`{key}` was {stored[key]!r} and is {value!r}"
        for key, value in now.items()
        if key in stored and not _same(stored[key], value)
    ]
    refuse_changes(config, changes)


def refuse_changes(config: Config, changes: list[str]) -> None:
    if changes:
        raise ConfigError(
            f"{config.name}: {config.run.output_dir} holds checkpoints of another experiment: {'; '.join(changes)}. "
            "Undo the change to resume, or choose another `output_dir`, or start afresh in this one with --restart."
        )


def _same(stored: Any, now: Any) -> bool:
    """Older records cut any text that looks like a plug-in's path, such as `system: /no_think Write a.py`."""
    was_cut = re.search(r"\.py(:\w+)?$", str(now)) is not None
    return stored == now or (was_cut and stored == _without_folders(now))
