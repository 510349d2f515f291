"""What a role asks of Slurm, and the environment of its workers. Values that reach an #SBATCH line are safe there."""

import math
import re
import shlex
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BeforeValidator, Field, field_serializer, field_validator

from suite.common.secrets import HIDDEN, holds_secret, remember
from suite.config.settings import Count, Natural, OneOrMore, Settings, absolute

JOB_KEYS = (  # one value for all pools
    *("time", "requeue", "signal_lead", "pack", "check", "offline", "shell_on_node"),
    *("plugin_cpus", "plugin_partition", "plugin_mem"),
)

# Options that hetsuite gives itself, each with the key that decides it, if there is one.
_TAKEN = {
    **{key.replace("_", "-"): f"slurm.{key}" for key in ("account", "partition", "qos", "reservation", "constraint")},
    **{"job-name": "slurm.job_name", "time": "slurm.time", "signal": "slurm.signal_lead", "nodes": "nnodes"},
    **dict.fromkeys(("requeue", "no-requeue"), "slurm.requeue"),
    **dict.fromkeys(("mem", "mem-per-cpu", "mem-per-gpu"), "slurm.mem"),
    **dict.fromkeys(("cpus-per-task", "cpus-per-gpu"), "slurm.cpus_per_gpu"),
    **dict.fromkeys(("gpus", "gpus-per-node", "gpus-per-task", "gpus-per-socket"), "slurm.gpu_request"),
    **dict.fromkeys(("ntasks", "ntasks-per-node", "ntasks-per-gpu"), "gpus"),
    **dict.fromkeys(("export", "export-file"), "slurm.env"),
    **dict.fromkeys(
        ("output", "error", "open-mode", "array", "wrap", "wait", "test-only", "kill-on-bad-exit", "het-group", "pty")
    ),
}


def _slurm_name(text: str) -> str:
    if not re.fullmatch(r"[\w.,:@+&|*()\[\]/-]+", text, re.ASCII):
        raise ValueError("Slurm's names are ASCII, with no spaces, quotes or signs such as $, % and #")
    return text


def _public(text: str) -> str:
    if holds_secret(text):
        raise ValueError("it holds a token or password, which other users could read. Put that in `slurm.env`")
    if "\0" in text:
        raise ValueError("it holds a NUL character")
    return text


def _option(text: str) -> str:
    match = re.fullmatch(r"--([a-z][a-z0-9-]*)(=.*)?", text, re.DOTALL)
    if not match:
        raise ValueError("write each option in its long form, as --name or --name=value")
    if match[1] == "gres" and re.search(r"[=,/]gpu\b", text):
        raise ValueError("GPUs are asked for with `gpus`, `slurm.gpu_type` and `slurm.gpu_request`")
    if match[1] in _TAKEN:
        key = _TAKEN[match[1]]
        raise ValueError(f"set `{key}` instead of --{match[1]}" if key else f"a run cannot work with --{match[1]}")
    return text


def _one_line(text: str) -> str:
    if re.search(r'["\\\x00-\x1f\x7f]', text):
        raise ValueError('an #SBATCH line cannot hold ", \\ or a line break')
    return text


def _interface(name: str) -> str:
    if not re.fullmatch(r"[\w.:-]{1,15}", name, re.ASCII):
        raise ValueError("it must name one network interface, such as ib0. Give NCCL's lists and patterns in `env`")
    return name


def _words(value: Any) -> Any:
    """One text is split as a shell would split it, without expanding anything."""
    return shlex.split(value) if isinstance(value, str) else value


Name = Annotated[str, AfterValidator(_slurm_name)]
Public = Annotated[str, AfterValidator(_public)]
Option = Annotated[Public, AfterValidator(_option)]


def seconds(limit: str) -> int:
    """A time in one of Slurm's six forms: M, M:S, H:M:S, D-H, D-H:M, D-H:M:S."""
    match = re.fullmatch(r"(?:(\d+)-)?(\d+(?::\d+){0,2})", limit.strip(), re.ASCII)
    if not match:
        raise ValueError("write it as 12:00:00 (hours, minutes, seconds), 2-00:00:00 (days) or 90 (minutes)")
    parts = [int(part) for part in match[2].split(":")]
    units = (3600, 60, 1) if match[1] or len(parts) == 3 else (60, 1)
    return int(match[1] or 0) * 86400 + sum(part * unit for part, unit in zip(parts, units, strict=False))


def clock(total: int) -> str:
    return f"{total // 3600:02}:{total // 60 % 60:02}:{total % 60:02}"


def megabytes(size: str) -> int:
    """Of a size such as 64G."""
    kilobytes = int(size[:-1]) * 1024 ** "KMGT".index(size[-1])
    return math.ceil(kilobytes / 1024)


class SlurmSettings(Settings):
    account: Name | None = None  # As for sbatch. Unset: `SBATCH_ACCOUNT`, or the site's.
    partition: Name | None = None  # As for sbatch. Unset: `SBATCH_PARTITION`, or the site's.
    qos: Name | None = None  # As for sbatch. Unset: `SBATCH_QOS`, or the site's.
    reservation: Name | None = None  # As for sbatch. Unset: `SBATCH_RESERVATION`.
    constraint: Name | None = None  # Features that the nodes must have, as for sbatch.
    job_name: Name | None = None  # Unset: the recipe and the role.
    time: str | None = None  # The time limit, as `90` (minutes), `12:00:00` or `2-00:00:00`. Unset: the partition's.
    gpu_type: Name | None = None  # Such as `h100`. `none` asks for no GPUs. Unset: any.
    gpus_per_node: Count | None = None  # The most that a pool takes on a node. Unset: the partition's, or 8.
    gpu_memory_gb: Count | None = None  # A GPU's memory as its maker states it, for `plan`. Unset: by `gpu_type`.
    cpus_per_gpu: Count | None = None  # Unset: a node's CPUs over its GPUs, at most 16; 4 if unknown.
    mem: str | None = None
    """Per node, such as `256G`. `0` is all, and `none` leaves out `--mem`. Unset: `plan`'s estimate."""
    gpu_request: Literal["gres", "gpus-per-node", "constraint", "exclusive"] = "gres"
    """How the site wants GPUs asked for."""
    sbatch_options: Annotated[tuple[Annotated[Option, AfterValidator(_one_line)], ...], BeforeValidator(_words)] = ()
    """Further options in their long form, such as `--exclude=n7`."""
    srun_options: Annotated[tuple[Option, ...], BeforeValidator(_words)] = ()  # The same for the workers' job steps.

    modules: Annotated[tuple[Public, ...], BeforeValidator(_words)] = ()  # Names for `module load`.
    env: dict[str, str] = Field(default_factory=dict, repr=False)
    """Environment variables, as plain text: nothing is expanded."""
    setup: OneOrMore[Public] = ()  # Lines of bash to run before each worker. One that fails stops it.
    prefix: Annotated[tuple[Public, ...], BeforeValidator(_words)] = ()
    """A command that wraps each worker, such as `apptainer exec --nv image.sif`."""
    python: Public | None = None  # The workers' Python, or its environment's folder. Unset: the controller's.
    interface: Annotated[str, AfterValidator(_interface)] | None = None  # The network for NCCL and gloo, such as `ib0`.

    spare_jobs: Natural = 0  # Jobs of further samplers that `submit` also queues, as `hetsuite join` would.
    spare_gpus: Count | None = None  # The GPUs of each. Unset: as for the rollout pool, like the next four.
    spare_partition: Name | None = None  # Their partition.
    spare_gpu_type: Name | None = None  # Their type of GPU.
    spare_qos: Name | None = None  # Their QOS.
    spare_account: Name | None = None  # Their account.

    plugin_cpus: Natural = 0  # CPUs beside the controller's, for tools, environments, agents and rewards.
    plugin_partition: Name | None = None  # Puts those and the controller in a component of their own, without GPUs.
    plugin_mem: str | None = None  # That component's memory. Unset: `plan`'s estimate.

    requeue: bool = True  # Whether Slurm may requeue the job. If not, the run submits a successor.
    signal_lead: Annotated[int, Field(ge=1, le=65535)] | None = None
    """Seconds before the time limit at which the run is told to save. Unset: a quarter of the limit, at most 600; 120
    if that is unknown."""
    pack: bool = False  # Asks for one ordinary job instead of a heterogeneous one.
    check: bool = True  # Before queueing, checks the request against the cluster and tries the plug-ins.
    offline: bool = True  # Runs the job with `HF_HUB_OFFLINE=1`.
    shell_on_node: bool = False  # `hetsuite shell` opens on the job's first node.

    def model_post_init(self, context: Any) -> None:
        remember(self.env, [*self.setup, *self.prefix])

    @property
    def counts_gpus(self) -> bool:
        """Whether Slurm is asked for a number of GPUs."""
        return self.gpu_type != "none" and self.gpu_request != "exclusive"

    @field_validator("time")
    @classmethod
    def _as_clock(cls, limit: str | None) -> str | None:
        if limit is None:
            return None
        if not (total := seconds(limit)):
            raise ValueError("it must be above zero. Leave it out to get the partition's default")
        return clock(total)

    @field_validator("mem", "plugin_mem")
    @classmethod
    def _with_unit(cls, size: str | None) -> str | None:
        if size is None or size == "none":
            return size
        match = re.fullmatch(r"(\d+) ?(?:([KMGT])I?B?)?", size.strip().upper(), re.ASCII)
        if not match:
            raise ValueError("write the memory per node as a whole number and a unit, such as 64G or 500M")
        return match[1] + (match[2] or "M")

    @field_validator("python")
    @classmethod
    def _program(cls, name: str | None) -> str | None:
        """A bare name is looked up on the worker's node. Links are kept: a venv's python is one."""
        if name is None:
            return None
        if not name.strip():
            raise ValueError("it must be a Python program, or the folder of an environment")
        path = absolute(Path(name))
        if (path / "bin" / "python").exists():
            return str(path / "bin" / "python")
        return str(path) if "/" in name else name

    @field_validator("env", mode="before")
    @classmethod
    def _variables(cls, variables: Any) -> Any:
        if not isinstance(variables, dict):
            raise ValueError("it must be a block of names and values, such as {NCCL_DEBUG: WARN}")
        for name, value in variables.items():
            if not re.fullmatch(r"[A-Za-z_]\w*", str(name), re.ASCII):
                raise ValueError("a variable's name holds only letters, digits and _, and is followed by `: `")
            if not isinstance(value, str | int | float) or "\0" in str(value):
                raise ValueError(f"{name} must be one text or number. Write '' for an empty one")
            if re.search(rf"\$\{{?{name}\b", str(value)):
                raise ValueError(f"${name} would stay text. To extend {name}, write an export line in `slurm.setup`")
        return {name: str(value).lower() if isinstance(value, bool) else value for name, value in variables.items()}

    @field_serializer("env")
    def _names_only(self, variables: dict[str, str]) -> dict[str, str]:
        """Any value may be a secret, so none is ever written out."""
        return dict.fromkeys(variables, HIDDEN)
