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
from suite.config.placement import shared_variables
from suite.config.settings import Mark
from suite.data.check import specs_of

FORMAT_VERSION = 1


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
            slurm = config.pools[0].slurm
            if slurm.check and config.plugins:
                _dry_run(config, snapshot, "plugins", {})
            if slurm.check and slurm.offline and not all(spec.is_local for spec, _ in specs_of(config.data)):
                _dry_run(config, snapshot, "data", {"HF_HUB_OFFLINE": "1"})
            yield text
    except ConfigError:  # after any other error, Slurm may have taken the job
        shutil.rmtree(snapshot.folder, ignore_errors=True)
        raise


def thaw(text: str) -> Config:
    stored = json.loads(text)
    variables = json.loads(os.environ.get(POOL_VARIABLES, "{}"))
    if stored["format_version"] != FORMAT_VERSION:
        raise ConfigError("another version of hetsuite queued this job. Submit it again.")
    fields = stored["config"]
    for pool in fields["pools"]:
        values = variables.get(pool["roles"][0], {})
        if values.keys() != pool["slurm"]["env"].keys():
            problem = "the values of `slurm.env` travel in the job's environment, and this job has lost them"
            raise ConfigError(f"{fields['name']}: {problem}. Queue it with `hetsuite submit`.")
        pool["slurm"]["env"] = values
    if fields["sampling"]:
        fields.setdefault("validation", {})  # the first release had no such keys
    os.environ["HETSUITE_MODULES"] = stored["modules"]
    os.environ.pop("PYTHONSAFEPATH", None)  # it was for this process, not for the programs that a reward starts
    return Config.model_validate_json(json.dumps(fields))


def _with_copies(config: Config, snapshot: Snapshot) -> dict[str, Any]:
    """The config's fields, naming copies in place of the files."""
    fields = config.model_dump(mode="json")
    try:
        for name, section in config.sections.items():
            values = fields[name]
            for key in section.code_keys():
                values[key] = _copy_code(values[key], snapshot)
            for key in section.keys_marked(Mark.NAMES_FILE):
                if values[key] and Path(values[key]).is_absolute():  # otherwise it names a built-in
                    values[key] = str(snapshot.add_file(Path(values[key])))
        snapshot.link_the_rest()
    except OSError as error:
        problem = f"cannot copy {error.filename or 'the plug-in files'} for the job: {error.strerror}"
        raise ConfigError(f"{config.name}: {problem}. Check the file, and the space in `output_dir`.") from None
    return fields


def _copy_code(spec: Any, snapshot: Snapshot) -> Any:
    """Return the key's value for the job: one spec, a list or a mapping of them, or None."""
    if isinstance(spec, list):
        return [_copy_code(each, snapshot) for each in spec]
    if isinstance(spec, dict):
        return {name: _copy_code(each, snapshot) for name, each in spec.items()}
    place, _, name = (spec or "").rpartition(":")
    if place.endswith(".py"):
        return f"{snapshot.add_file(Path(place))}:{name}"
    if place:
        snapshot.add_module(place)
    return spec


def _dry_run(config: Config, snapshot: Snapshot, what: str, variables: dict[str, str]) -> None:
    """Load in a process of its own what the job will load, so that it fails now and not after the wait."""
    arguments = ["launchers.submit.dry_run", what, str(snapshot.folder / "config.json")]
    try:
        _in_child(config, what, arguments, variables)
    except ConfigError as error:
        raise ConfigError(str(error).replace(str(snapshot.folder), "")) from None


def method_notices(config: Config) -> list[str]:
    """Try the user's method on a made-up batch, as `submit` does with its frozen copy."""
    if not (config.method_code and config.pools[0].slurm.check):
        return []
    output = _in_child(config, "method", ["suite.controller.trial"], {}, config.model_dump_json())
    return json.loads(output.splitlines()[-1])


def _in_child(config: Config, what: str, arguments: list[str], variables: dict[str, str], given: str = "") -> bytes:
    """Run a module with `given` as its input, and return its output."""
    command = [sys.executable, "-P", "-m", *arguments]
    environment = os.environ | shared_variables(config.pools) | variables
    limit = config.runtime.startup_timeout
    try:
        done = subprocess.run(command, env=environment, input=given.encode(), capture_output=True, timeout=limit)
    except subprocess.TimeoutExpired:
        raise ConfigError(f"{config.name}: loading the {what} took over `startup_timeout: {limit:g}` s.") from None
    if done.returncode:
        reason = done.stderr.decode(errors="replace").strip()[-4000:]
        raise ConfigError(
            f"{config.name}: {reason or f'loading the {what} ended with status {done.returncode}.'}\n"
            "If the job itself would not fail in that way, set `slurm.check: false`."
        )
    return done.stdout
