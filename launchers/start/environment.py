"""The surroundings of a pool's workers and of the controller: Python, variables, modules, a container."""

import contextlib
import os
import shlex
import subprocess
import sys
from collections.abc import Iterator, Mapping

from suite.common.errors import ConfigError
from suite.config.config import Config
from suite.config.placement import Pool

# The values of `slurm.env` in a queued job, by pool. Slurm keeps a job's environment private, also over a requeue.
POOL_VARIABLES = "HETSUITE_POOL_VARIABLES"
_SETUP = "HETSUITE_SETUP"  # in the environment, since other users can read a command line
_FIND_MODULE = """for file in "$MODULESHOME/init/bash" /etc/profile.d/*lmod.sh /etc/profile.d/modules.sh; do
    type module >/dev/null 2>&1 || [ ! -f "$file" ] || . "$file"
done"""


def worker_command(pool: Pool) -> list[str]:
    # -P keeps the user's folder off the module path, where a file such as random.py would break the worker.
    return [pool.slurm.python or sys.executable, "-u", "-P", "-m", "suite.worker.process"]


def check_python(config: Config, pool: Pool) -> None:
    """That a pool's own Python has hetsuite, unless it may work only in the surroundings that it gets on a node."""
    slurm = pool.slurm
    if not slurm.python or slurm.modules or slurm.setup or slurm.prefix or slurm.srun_options:
        return
    try:
        command = [slurm.python, "-P", "-c", "import suite.worker"]
        subprocess.run(command, env=os.environ | slurm.env, capture_output=True, timeout=120, check=True)
    except (OSError, subprocess.SubprocessError) as error:
        reason = error.strerror if isinstance(error, OSError) else "it cannot import hetsuite"
        raise ConfigError(
            f"{config.name}: `slurm.python: {slurm.python}` cannot run the {pool.name} pool ({reason}). Name a Python "
            "3.11 or later with hetsuite installed; if it works only on compute nodes, set `slurm.check: false`."
        ) from None


def on_node(pool: Pool, command: list[str]) -> tuple[list[str], dict[str, str]]:
    """What srun must start, and the variables that it needs, for `command` to run in the pool's surroundings."""
    slurm, lines = pool.slurm, list[str]()
    if slurm.modules:
        lines += [_FIND_MODULE, f"module load {shlex.join(slurm.modules)} || exit"]
    # NCCL takes a plain name as a prefix.
    network = {"NCCL_SOCKET_IFNAME": f"={slurm.interface}", "GLOO_SOCKET_IFNAME": str(slurm.interface)}
    variables = (network if slurm.interface else {}) | slurm.env
    lines += [f"export {name}={shlex.quote(value)}" for name, value in variables.items()]
    lines += [f"eval {shlex.quote(line)} || exit" for line in slurm.setup]
    if not lines:
        return [*slurm.prefix, *command], {}
    script = "\n".join([f"unset {_SETUP}", *lines, f"exec {shlex.join([*slurm.prefix, *command])}"])
    return ["bash", "-c", f'eval "${_SETUP}"'], {_SETUP: script}


@contextlib.contextmanager
def exported(variables: Mapping[str, str]) -> Iterator[None]:
    before = {name: os.environ.get(name) for name in variables}
    os.environ.update(variables)
    try:
        yield
    finally:
        for name, value in before.items():
            if value is None:
                os.environ.pop(name, None)
            else:
                os.environ[name] = value
