"""The run folder: making it, and the files that describe the run."""

import contextlib
import importlib.metadata
import json
import re
from pathlib import Path
from typing import Any

from suite.common.errors import ConfigError
from suite.common.json_log import redacted, write_json
from suite.config.config import Config
from suite.weights.folder import RECORD

FORMAT_VERSION = 1
ARGUMENTS = "args.json"
STATUS = "status.json"
ACTIVE = ("queued", "running", "requeued")
NEW_RATES = "new_rates.json"  # of a run that went on at other rates after it had diverged
_WRITTEN = re.compile(
    r"(replaced-|damaged-|diverged-)?checkpoint-\d+(-merged)?(-\d{8}-\d{6}.*)?|\.checkpoint-.*\.partial|export-\d+"
    r"|(args|new_rates|status|trace|usage)\.json|(logging|completions|telemetry)\.jsonl|report\.html"
    r"|logs|slurm|frozen|joining|profiles|inputs|observations|validation|wandb|tensorboard"
)
_PACKAGES = ("hetsuite", "torch", "megatron-core", "transformers", "submitit")


def make_folder(config: Config) -> Path:
    """Return the run's log folder."""
    logs = config.run.output_dir / "logs"
    if not _is_a_runs(logs.parent):
        for name in (ARGUMENTS, "logging.jsonl", "completions.jsonl"):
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


def _is_a_runs(folder: Path) -> bool:
    if arguments := read_arguments(folder):
        return "format_version" in arguments
    return "pid" in read_status(folder) or any(folder.glob(f"checkpoint-*/{RECORD}"))  # args.json may be damaged


def written_by_runs(folder: Path) -> list[Path]:
    """The checkpoints come first, and args.json last: what is left of a move that broke off is still a run's."""
    if not (_is_a_runs(folder) or "format_version" in read_status(folder)):
        return []
    paths = [path for path in folder.iterdir() if _WRITTEN.fullmatch(path.name)]
    if (folder / "images" / "loss.png").exists():  # a data set's pictures may have a folder of that name
        paths.append(folder / "images")
    return sorted(paths, key=lambda path: ("checkpoint" not in path.name, path.name == ARGUMENTS))


def read_arguments(folder: Path) -> dict[str, Any]:
    return _read(folder / ARGUMENTS)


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


def write_arguments(config: Config, dtype: str | None) -> None:
    values = config.resolved() | {"torch_dtype": dtype, "versions": versions(), "format_version": FORMAT_VERSION}
    write_json(config.run.output_dir / ARGUMENTS, redacted(values))
