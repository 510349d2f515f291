"""What a run asks of Slurm: a component for each pool, as options of sbatch and salloc and as the batch script."""

import re
from collections.abc import Sequence
from pathlib import Path

from launchers.slurm.inventory import read_inventory
from launchers.slurm.sizing import ResourceRequest, controller_request, size_request
from launchers.slurm.slices import packed
from suite.common.errors import ConfigError
from suite.config.config import Config
from suite.config.placement import Pool

_LONGEST_LEAD = 600
_LEAD_WITHOUT_LIMIT = 120


def components(config: Config, ask_cluster: bool) -> list[ResourceRequest]:
    """One per pool, or per set of packed pools. What the config leaves out follows from the partition's nodes."""
    inventory = read_inventory() if ask_cluster else {}
    own = [controller_request(config)] if config.pools[0].slurm.plugin_partition else []
    return own + [size_request(config, pools, inventory) for pools in packed(config.pools)]


def sized_pools(config: Config, job: list[ResourceRequest]) -> list[tuple[Pool, ResourceRequest]]:
    """The pools in the config's order, with `nnodes` filled in, each with its component."""
    found = {pool.name: (pool, request) for request in job for pool in request.pools}
    return [found[pool.name] for pool in config.pools]


def inherited_keys(config: Config) -> list[str]:
    """The options that no pool sets, and that may therefore come from an SBATCH_ variable."""
    keys = ("account", "partition", "qos", "reservation")
    return [key.upper() for key in keys if not any(getattr(pool.slurm, key) for pool in config.pools)]


def slurm_log(config: Config, job_id: str = "%j") -> Path:
    return config.run.output_dir / "logs" / f"slurm-{job_id}.log"


def batch_script(config: Config, job: list[ResourceRequest], command: str, more: Sequence[str] = ()) -> str:
    """Every component states every option, since Slurm carries only some of them over from the first."""
    if re.search(r'[%"\\\x00-\x1f\x7f]', str(config.run.output_dir)):
        problem = f'Slurm gives a meaning to %, ", \\ and line breaks in `output_dir: {str(config.run.output_dir)!r}`'
        raise ConfigError(f"{config.name}: {problem}. Choose a path without them.")
    slurm = config.pools[0].slurm
    batch = [
        f"--output={slurm_log(config)}",
        "--open-mode=append",
        f"--signal=B:USR2@{slurm.signal_lead or _default_lead(job)}",
        "--requeue" if slurm.requeue else "--no-requeue",
        *more,
    ]
    headers = ["".join(map(_directive, [*options(config, request), *batch])) for request in job]
    # PYTHONSAFEPATH keeps the files of the working folder, which are not frozen, off the module path.
    variables = "SUBMITIT_EXECUTOR=slurm SUBMITIT_LOG_LEVEL=WARNING PYTHONSAFEPATH=1"
    body = ["trap '' USR2  # until the controller handles it", f"export {variables}"]
    if slurm.offline:
        body.append("export HF_HUB_OFFLINE=1  # submit has filled the caches")
    return "\n".join(["#!/bin/bash", "#SBATCH hetjob\n".join(headers), *body, f"exec {command}\n"])


def options(config: Config, request: ResourceRequest) -> list[str]:
    """Those that sbatch and salloc share."""
    slurm = request.slurm
    values = {
        "job-name": slurm.job_name or f"{config.algorithm.recipe}-{request.name}",
        **slurm.model_dump(include={"account", "partition", "qos", "reservation", "constraint", "time"}),
        "nodes": request.nodes,
        # One nominal task holds each node's CPUs, so that the controller's need not divide by the workers.
        "ntasks": request.nodes,
        "ntasks-per-node": 1,
        "cpus-per-task": request.cpus_per_node,
        **_gpus(request),
        "mem": request.mem,
    }
    extra = [option for option in slurm.sbatch_options if not option.startswith("--gres=")]
    if others := [option.removeprefix("--gres=") for option in slurm.sbatch_options if option not in extra]:
        values["gres"] = ",".join(filter(None, [values.get("gres"), *others]))  # a second --gres would replace it
    whole = ["--exclusive"] if slurm.gpu_request == "exclusive" else []
    return [f"--{name}={value}" for name, value in values.items() if value is not None] + whole + extra


def _gpus(request: ResourceRequest) -> dict[str, str]:
    """Always per node: bound to tasks, GPUs would be hidden from each other and NCCL would lose NVLink."""
    slurm = request.slurm
    typed = ":".join(filter(None, [slurm.gpu_type, str(request.gpus_per_node)]))
    if not slurm.counts_gpus:
        return {}
    if slurm.gpu_request == "gpus-per-node":
        return {"gpus-per-node": typed}
    if slurm.gpu_request == "constraint" and slurm.gpu_type:
        other = f"({slurm.constraint})" if re.fullmatch(r"[^([]*\|[^([]*", slurm.constraint or "") else slurm.constraint
        return {"gres": f"gpu:{request.gpus_per_node}", "constraint": "&".join(filter(None, [slurm.gpu_type, other]))}
    return {"gres": f"gpu:{typed}"}


def _default_lead(job: list[ResourceRequest]) -> int:
    limits = [request.seconds for request in job if request.seconds]
    return min(_LONGEST_LEAD, max(1, min(limits) // 4)) if limits else _LEAD_WITHOUT_LIMIT


def _directive(option: str) -> str:
    """sbatch splits the line at spaces and ends it at #, outside quotes. It expands nothing."""
    name, _, value = option.partition("=")
    quoted = name == "--output" or re.search(r"[\s#']", value)
    return f'#SBATCH {name}="{value}"\n' if quoted else f"#SBATCH {option}\n"
