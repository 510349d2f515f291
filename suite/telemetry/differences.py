"""What tells several runs apart: their names, and the settings in which they differ."""

import json
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

_NO_SETTINGS = ("output_dir", "format_version", "versions", "wandb_exp_name")
_FROZEN_COPY = re.compile(r'/[^"]*?/frozen/\d{8}-\d{6}-\w+(?=/)')  # each submission has its own


def names(runs: Sequence[Path]) -> dict[Path, str]:
    """Each run's path below the folder that holds them all."""
    above = os.path.commonpath([run.resolve().parent for run in runs])
    return {run: str(run.resolve().relative_to(above)) for run in runs}


def differences(runs: Mapping[Path, Mapping[str, Any]]) -> dict[str, dict[Path, str]]:
    """By key, the value in each run that has the key, as text. `runs` has each one's args.json."""
    values: dict[str, dict[Path, str]] = {}
    for run, arguments in runs.items():
        unknown = () if arguments.get("torch_dtype") else ("torch_dtype",)  # until the run starts
        for key, text in _flat({key: arguments[key] for key in arguments if key not in (*_NO_SETTINGS, *unknown)}):
            values.setdefault(key, {})[run] = text
    return {key: by_run for key, by_run in values.items() if len(set(by_run.values())) > 1}


def _flat(values: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, str]]:
    for key, value in values.items():
        if isinstance(value, dict):
            yield from _flat(value, f"{prefix}{key}.")
        else:
            text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
            yield f"{prefix}{key}", _FROZEN_COPY.sub("", text)


def shortened(by_run: Mapping[Path, str]) -> dict[Path, str]:
    """Paths without the folders that they all begin with."""
    texts = by_run.values()
    if not all(text.startswith("/") for text in texts):
        return dict(by_run)
    shared = os.path.commonpath([Path(text).parent for text in texts])
    return {run: f".../{Path(text).relative_to(shared)}" for run, text in by_run.items()}
