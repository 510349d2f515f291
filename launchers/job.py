"""What a run asks of Slurm: one component per pool, and the batch script that says so."""

import re
from dataclasses import dataclass
from pathlib import Path

from launchers import cluster
from suite.config.config import Config
from suite.config.placement import Pool
from suite.config.slurm import seconds
from suite.errors import ConfigError

CONTROLLER_CPUS = 2
_ASSUMED_GPUS_PER_NODE = 8
_ASSUMED_CPUS_PER_GPU = 4
_MOST_CPUS_PER_GPU = 16


@dataclass(frozen=True)
class Component:
    pool: Pool
    nodes: int
    cpus_per_gpu: int
    cpus_per_node: int  # with the controller's, in the first component
    mem: str | None  # per node

    @property
    def gpus_per_node(self) -> int:
        return self.pool.gpus // self.nodes


def components(config: Config, ask_cluster: bool) -> list[Component]:
    """What the config leaves out follows from the partition's nodes: a pool takes its GPUs' share of each."""
    return [_component(config, pool, ask_cluster) for pool in config.pools]


def _component(config: Config, pool: Pool, ask_cluster: bool) -> Component:
    slurm, no_gpus = pool.slurm, pool.slurm.gpu_type == "none"
    shape = cluster.node_shape(slurm.partition, None if no_gpus else slurm.gpu_type) if ask_cluster else None
    if shape and (no_gpus or not shape.gpus):
        shape = None
    most = slurm.gpus_per_node or (shape.gpus if shape else pool.gpus if pool.nnodes else _ASSUMED_GPUS_PER_NODE)
    nodes = next((count for count in config.node_counts(pool) if pool.gpus // count <= most), None)
    if nodes is None:
        problem = f"the {pool.gpus} GPUs of the {pool.name} pool do not fit nodes of {most} GPUs"
        raise ConfigError(
            f"{config.name}: {problem}. Check `nnodes`, `slurm.gpus_per_node` and `tensor_model_parallel_size`."
        )
    per_node, reserved = pool.gpus // nodes, CONTROLLER_CPUS if pool.name == "train" else 0
    cpus, mem = 1 if no_gpus else _ASSUMED_CPUS_PER_GPU, None
    if shape:
        cpus = min(max(1, (shape.cpus - reserved) // shape.all_gpus), _MOST_CPUS_PER_GPU)
        mem = f"{shape.megabytes * 9 // 10 * per_node // shape.all_gpus}M"  # a node keeps some for itself
    cpus = slurm.cpus_per_gpu or cpus
    total = cpus * per_node + reserved
    if shape:
        total = max(min(total, shape.cpus), cpus * per_node)
    return Component(pool, nodes, cpus, total, slurm.mem or mem)


def slurm_log(config: Config, job_id: str = "%j") -> Path:
    return config.run.output_dir / "logs" / f"slurm-{job_id}.log"


def batch_script(config: Config, job: list[Component], command: str) -> str:
    """Every component states every option, since Slurm carries only some of them over from the first."""
    if re.search(r'[%"\\\x00-\x1f\x7f]', str(config.run.output_dir)):
        problem = f'Slurm gives a meaning to %, ", \\ and line breaks in `output_dir: {str(config.run.output_dir)!r}`'
        raise ConfigError(f"{config.name}: {problem}. Choose a path without them.")
    time = next((component.pool.slurm.time for component in job if component.pool.slurm.time), None)
    headers = ["".join(f"#SBATCH {option}\n" for option in _options(config, component, time)) for component in job]
    return (
        "#!/bin/bash\n"
        + "#SBATCH hetjob\n".join(headers)
        + "\ntrap '' USR2  # until the controller handles it"
        + f"\nexport SUBMITIT_EXECUTOR=slurm SUBMITIT_LOG_LEVEL=WARNING\nexec {command}\n"
    )


def _options(config: Config, component: Component, time: str | None) -> list[str]:
    pool, slurm = component.pool, component.pool.slurm
    # GPUs are asked for per node: bound to tasks, they would be hidden from each other and NCCL would lose NVLink.
    gres = ":".join(filter(None, ["gpu", slurm.gpu_type, str(component.gpus_per_node)]))
    options = {
        "job-name": slurm.job_name or f"{config.algorithm.recipe}-{pool.name}",
        **slurm.model_dump(include={"account", "partition", "qos", "reservation", "constraint"}),
        "time": time,
        "nodes": component.nodes,
        # One nominal task holds each node's CPUs, so that the controller's need not divide by the workers.
        "ntasks": component.nodes,
        "ntasks-per-node": 1,
        "cpus-per-task": component.cpus_per_node,
        "gres": None if slurm.gpu_type == "none" else gres,
        "mem": component.mem,
        "output": f'"{slurm_log(config)}"',
        "open-mode": "append",
        "signal": f"B:USR2@{slurm.signal_lead or (min(600, max(1, seconds(time) // 4)) if time else 120)}",
    }
    flags = ["--requeue" if slurm.requeue else "--no-requeue"]
    return [f"--{name}={value}" for name, value in options.items() if value is not None] + flags
