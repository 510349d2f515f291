"""The run folder: making it, and the files that describe the run."""

import contextlib
import importlib.metadata
import json
from pathlib import Path
from typing import Any

from suite.common.errors import ConfigError
from suite.common.json_log import redacted, write_json
from suite.config.config import Config

FORMAT_VERSION = 1
STATUS = "status.json"
_PACKAGES = ("hetsuite", "torch", "megatron-core", "transformers", "submitit")


def make_folder(config: Config) -> Path:
    """Return the run's log folder."""
    logs = config.run.output_dir / "logs"
    if "format_version" not in _read(logs.parent / "args.json"):
        for name in ("args.json", "logging.jsonl", "completions.jsonl"):
            if (logs.parent / name).exists():
                problem = f"`output_dir: {logs.parent}` holds {name}, which hetsuite did not write and would replace"
                raise ConfigError(f"{config.name}: {problem}. Choose another folder.")
    try:
        logs.mkdir(parents=True, exist_ok=True)
        (logs / "controller.log").touch()
    except OSError as error:
        problem = f"cannot write to `output_dir: {logs.parent}` ({error.strerror})"
        raise ConfigError(f"{config.name}: {problem}. Choose another.") from None
    return logs


def read_status(folder: Path) -> dict[str, Any]:
    return _read(folder / STATUS)


def _read(path: Path) -> dict[str, Any]:
    try:
        return dict(json.loads(path.read_bytes()))
    except (OSError, ValueError, TypeError):
        return {}


def versions() -> dict[str, str]:
    found = {}
    for package in _PACKAGES:
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):  # run from a checkout
            found[package] = importlib.metadata.version(package)
    return found


def write_arguments(config: Config, dtype: str) -> None:
    values = config.resolved() | {"torch_dtype": dtype, "versions": versions(), "format_version": FORMAT_VERSION}
    write_json(config.run.output_dir / "args.json", redacted(values))
