"""What a queued job takes with it, so that later edits do not change it: the config, and copies of its plug-ins."""

import contextlib
import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from launchers.start.environment import POOL_VARIABLES, exported
from launchers.submit.snapshot import Snapshot
from suite.common.errors import ConfigError
from suite.config.config import Config
from suite.config.data import Spec
from suite.config.placement import shared_variables

FORMAT_VERSION = 1
_CODE_KEYS = ("reward_funcs", "tools", "environment")  # file.py:name or module:name


@contextlib.contextmanager
def frozen(config: Config) -> Iterator[str]:
    """Yield the text from which `thaw` restores the config, in a job that is submitted inside the block."""
    parent = config.run.output_dir / "frozen"
    parent.mkdir(parents=True, exist_ok=True)
    # Private, since code may hold keys.
    snapshot = Snapshot(Path(tempfile.mkdtemp(prefix=time.strftime("%Y%m%d-%H%M%S-"), dir=parent)))
    try:
        fields = _with_copies(config, snapshot)
        modules = str(snapshot.place(Path.cwd()))
        text = json.dumps({"format_version": FORMAT_VERSION, "modules": modules, "config": fields}, indent=1)
        (snapshot.folder / "config.json").write_text(text)
        with exported({POOL_VARIABLES: json.dumps({pool.name: pool.slurm.env for pool in config.pools})}):
            slurm, sources = config.pools[0].slurm, (*config.data.dataset, *config.data.val_dataset)
            if slurm.check and plugins(config):
                _rehearse(config, snapshot, "plugins", {})
            if slurm.check and slurm.offline and not all(Spec.parse(source).is_local for source in sources):
                _rehearse(config, snapshot, "data", {"HF_HUB_OFFLINE": "1"})
            yield text
    except ConfigError:  # after any other error, Slurm may have taken the job
        shutil.rmtree(snapshot.folder, ignore_errors=True)
        raise


def thaw(text: str) -> Config:
    stored, variables = json.loads(text), json.loads(os.environ.get(POOL_VARIABLES, "{}"))
    if stored["format_version"] != FORMAT_VERSION:
        raise ConfigError("another version of hetsuite queued this job. Submit it again.")
    fields = stored["config"]
    for pool in fields["pools"]:
        values = variables.get(pool["roles"][0], {})
        if values.keys() != pool["slurm"]["env"].keys():
            problem = "the values of `slurm.env` travel in the job's environment, and this job has lost them"
            raise ConfigError(f"{fields['name']}: {problem}. Queue it with `hetsuite submit`.")
        pool["slurm"]["env"] = values
    os.environ["HETSUITE_MODULES"] = stored["modules"]
    os.environ.pop("PYTHONSAFEPATH", None)  # it was for this process, not for the programs that a reward starts
    return Config.model_validate_json(json.dumps(fields))


def plugins(config: Config) -> list[tuple[str, str]]:
    """The user's code that the config names, each with its key."""
    values = {key: value for key, value in config.resolved().items() if key in _CODE_KEYS and value}
    specs = ((key, spec) for key, value in values.items() for spec in (value if isinstance(value, list) else [value]))
    return [(key, spec) for key, spec in specs if ":" in spec]


def _with_copies(config: Config, snapshot: Snapshot) -> dict[str, Any]:
    """The config's fields, naming copies in place of the files."""

    def copy(spec: Any) -> Any:
        if isinstance(spec, list):
            return list(map(copy, spec))
        place, _, name = spec.rpartition(":")
        if place.endswith(".py"):
            return f"{snapshot.add_file(Path(place))}:{name}"
        if place:
            snapshot.add_module(place)
        return spec

    fields = config.model_dump(mode="json")
    try:
        for section in (section for section in fields.values() if isinstance(section, dict)):
            section |= {key: copy(section[key]) for key in _CODE_KEYS if section.get(key)}
        if (template := Path(config.data.chat_template or "")).is_absolute():
            fields["data"]["chat_template"] = str(snapshot.add_file(template))
        snapshot.link_the_rest()
    except OSError as error:
        problem = f"cannot copy {error.filename or 'the plug-in files'} for the job: {error.strerror}"
        raise ConfigError(f"{config.name}: {problem}. Check the file, and the space in `output_dir`.") from None
    return fields


def _rehearse(config: Config, snapshot: Snapshot, what: str, variables: dict[str, str]) -> None:
    """Load in a process of its own what the job will load, so that it fails now and not after the wait."""
    command = [sys.executable, "-P", "-m", "launchers.submit.dry_run", what, str(snapshot.folder / "config.json")]
    environment, limit = os.environ | shared_variables(config.pools) | variables, config.runtime.startup_timeout
    try:
        done = subprocess.run(command, env=environment, stdin=subprocess.DEVNULL, capture_output=True, timeout=limit)
    except subprocess.TimeoutExpired:
        raise ConfigError(f"{config.name}: loading the {what} took over `startup_timeout: {limit:g}` s.") from None
    if done.returncode:
        reason = done.stderr.decode(errors="replace").replace(str(snapshot.folder), "").strip()[-2000:]
        raise ConfigError(
            f"{config.name}: {reason or f'loading the {what} ended with status {done.returncode}.'}\n"
            "If that fails only on this machine, set `slurm.check: false`."
        )
