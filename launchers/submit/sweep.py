"""`submit --sweep`: a config for each combination of values, in folders under one `output_dir`."""

import itertools
import json
import math
import os
import re
from collections.abc import Sequence
from pathlib import Path

from suite.checkpoint.run_folder import read_status
from suite.common.errors import ConfigError
from suite.common.secrets import redact
from suite.config.config import Config
from suite.controller.preflight import load_checked

_MOST_RUNS = 1000
_LONGEST_VALUE = 40  # characters of it in a folder's name


def sweep_configs(path: Path, overrides: Sequence[str], site: str | None, sweeps: Sequence[str]) -> list[Config]:
    """Each of `sweeps` is KEY=VALUE,VALUE,..."""
    choices = _choices(sweeps)
    if (count := math.prod(map(len, choices))) > _MOST_RUNS:
        raise ConfigError(f"this sweep has {count:,} runs. Split it into sweeps of {_MOST_RUNS:,} or fewer.")
    configs = []
    for combination in itertools.product(*choices):
        swept = [override for override, _ in combination]
        try:
            config, _ = load_checked(path, [*overrides, *swept], site)
            own = _own_overrides(config, name=",".join(name for _, name in combination))
            configs.append(load_checked(path, [*overrides, *swept, *own], site)[0])
        except ConfigError as error:
            raise ConfigError(f"{error}\nThat is with {redact(' '.join(swept))}. Nothing was queued.") from None
    if read_status(folder := configs[0].run.output_dir.parent):
        raise ConfigError(f"{path}: `output_dir: {folder}` holds a run of its own. Give the sweep another.")
    return configs


def _own_overrides(config: Config, name: str) -> list[str]:
    folder, tracking = config.run.output_dir, config.tracking
    own = {"output_dir": str(folder / name)}
    if not (tracking.wandb_group or os.environ.get("WANDB_RUN_GROUP")):
        own["wandb_group"] = folder.name
    if tracking.wandb_exp_name:
        own["wandb_exp_name"] = f"{tracking.wandb_exp_name}-{name}"
    return [f"{key}={json.dumps(value, ensure_ascii=False)}" for key, value in own.items()]


def _choices(sweeps: Sequence[str]) -> list[list[tuple[str, str]]]:
    """For each key, its overrides, each with its part of a folder's name."""
    choices: dict[str, list[tuple[str, str]]] = {}
    for sweep in sweeps:
        key, _, text = sweep.partition("=")
        values = _split(text)
        if not key or not all(values):
            raise ConfigError(f"cannot read --sweep {redact(sweep)!r}. Write KEY=VALUE,VALUE, as in lr=1e-6,1e-5.")
        if key == "output_dir":
            raise ConfigError("`output_dir` cannot be swept: each run gets a folder under it.")
        if key in choices or len(set(values)) < len(values):
            raise ConfigError(f"--sweep repeats `{key}` or one of its values. Give each once.")
        names = [re.sub(r"[^\w.+-]+", "-", redact(value))[-_LONGEST_VALUE:].strip("-") for value in values]
        if len(set(names)) < len(names):
            names = [f"{number}-{name}" for number, name in enumerate(names, 1)]
        choices[key] = [(f"{key}={value}", f"{key}={name}") for value, name in zip(values, names, strict=True)]
    return list(choices.values())


def _split(text: str) -> list[str]:
    """At the commas that are outside brackets and quotes."""
    values, depth = [""], 0
    for token in re.findall(r"""(?<!\w)"(?:\\.|[^"\\])*"|(?<!\w)'(?:''|[^'])*'|.""", text, re.DOTALL):
        depth += (token in ("[", "{")) - (token in ("]", "}"))
        if token == "," and not depth:
            values.append("")
        else:
            values[-1] += token
    return [value.strip() for value in values]
