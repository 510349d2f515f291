"""The surroundings of a pool's workers and of the controller: Python, variables, modules, a container."""

import contextlib
import os
import shlex
import sys
from collections.abc import Iterator, Mapping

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


def on_node(pool: Pool, command: list[str]) -> tuple[list[str], dict[str, str]]:
    """What srun must start, and the variables that it needs, for `command` to run in the pool's surroundings."""
    slurm = pool.slurm
    lines: list[str] = []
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
    """Unlike mock.patch.dict, it never empties the environment, which other threads may be reading."""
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
