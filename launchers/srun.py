"""Workers as job steps in the current allocation: one step per pool, which every site allows."""

import collections
import os
import socket
from collections.abc import Sequence

from launchers import cluster
from launchers.cluster import Node
from launchers.environment import on_node, worker_command
from launchers.local import spawn
from suite.config.config import Config
from suite.config.placement import Pool
from suite.errors import ConfigError
from suite.runtime.launcher import Process, Ticket

# srun takes these as options, but they describe the whole allocation, or another of its components.
_INHERITED = (
    *("SLURM_NTASKS", "SLURM_NPROCS", "SLURM_NNODES", "SLURM_CPUS_PER_", "SLURM_MEM_PER_", "SLURM_GPUS"),
    *("SLURM_TRES_", "SLURM_CPU_BIND", "SLURM_DISTRIBUTION", "SLURM_EXPORT_ENV", "SRUN_CPUS_PER_TASK"),
)


class SrunLauncher:
    """In a heterogeneous job each pool takes a component. In a plain one, pools take disjoint GPUs of its nodes."""

    def __init__(self, config: Config, job_id: str) -> None:
        self.job_id: str | None = job_id
        components = cluster.job_components(job_id)
        if 1 < len(components) < len(config.pools):
            problem = f"{config.name} has {len(config.pools)} pools, but job {job_id} has {len(components)} components"
            raise ConfigError(f"{problem}. Allocate one per pool, or a single one for all.")
        self._options: dict[str, list[str]] = {}
        self._threads: dict[str, int] = {}
        self._first_gpus: dict[tuple[str, str], int] = {}
        taken = collections.Counter[str]()
        for index, pool in enumerate(config.pools):
            nodes = _choose_nodes(config, pool, components[index % len(components)], taken)
            per_node = pool.gpus // len(nodes)
            few = [node for node in nodes if node.cpus < taken[node.name] + per_node]
            if few and _needs_gpus(config, pool):
                problem = f"job {job_id} has {few[0].cpus} CPUs on {few[0].name}, fewer than its workers there"
                raise ConfigError(f"{config.name}: {problem}. Allocate with --cpus-per-gpu=4 or more.")
            self._first_gpus |= {(pool.name, node.name): taken[node.name] for node in nodes}
            taken.update({node.name: per_node for node in nodes})
            self._threads[pool.name] = min(node.cpus for node in nodes) // per_node
            visible = min(node.gpus for node in nodes)
            self._options[pool.name] = [
                # Left out, it would be the job's request, which may be per task or for all nodes together.
                *([f"--gres=gpu:{visible}"] if visible else []),
                *([f"--het-group={index}"] if len(components) > 1 else []),
                f"--nodelist={','.join(node.name for node in nodes)}",
                *(f"--nodes={len(nodes)}", f"--ntasks={pool.gpus}", f"--ntasks-per-node={per_node}"),
            ]
        self.address = _address_towards([node for nodes in components for node in nodes])

    def start(self, pool: Pool, ticket: Ticket) -> list[Process]:
        # With no --cpus-per-task, the step may use all the CPUs that the job holds on its nodes.
        sharing = "--overlap", "--overcommit", "--cpu-bind=none", "--distribution=block"
        command = [
            "srun",
            f"--job-name={pool.name}",
            *self._options[pool.name],
            *sharing,
            "--kill-on-bad-exit=1",
            "--export=ALL",
        ]
        environment = {name: value for name, value in os.environ.items() if not name.startswith(_INHERITED)}
        worker, variables = on_node(pool, worker_command(pool))
        command += [*pool.slurm.srun_options, *worker]
        return [spawn(command, ticket, min(self._threads[pool.name], 16), environment | variables)]

    def first_gpu(self, pool: Pool, node: str) -> int:
        return self._first_gpus[pool.name, node]


def _needs_gpus(config: Config, pool: Pool) -> bool:
    return config.runtime.device != "cpu" and pool.slurm.gpu_type != "none"


def _choose_nodes(config: Config, pool: Pool, nodes: Sequence[Node], taken: collections.Counter[str]) -> list[Node]:
    """The fewest nodes that can each give the pool the same number of free GPUs."""
    ranked = sorted(nodes, key=lambda node: taken[node.name] - node.gpus)
    for count in config.node_counts(pool):
        chosen = ranked[:count]
        room = min(node.gpus for node in chosen) - max(taken[node.name] for node in chosen)
        if len(chosen) == count and (room >= pool.gpus // count or not _needs_gpus(config, pool)):
            return chosen
    free = ", ".join(f"{max(0, node.gpus - taken[node.name])} on {node.name}" for node in nodes)
    wanted = f"{pool.gpus} GPUs" + (f" on {pool.nnodes} nodes" if pool.nnodes else ", equally many on each node")
    raise ConfigError(
        f"{config.name}: the {pool.name} pool needs {wanted}, but this allocation has free: {free}. "
        "Allocate more, lower `gpus`, or set `device: cpu` to train without GPUs."
    )


def _address_towards(nodes: Sequence[Node]) -> str:
    """This machine's address on the network that leads to the job's other nodes. Connecting sends no packet."""
    here = os.environ.get("SLURMD_NODENAME") or socket.gethostname().partition(".")[0]
    target = next((node for node in nodes if node.name != here), None)
    if target is None:
        return "127.0.0.1"
    with socket.socket(type=socket.SOCK_DGRAM) as probe:
        try:
            probe.connect((cluster.node_address(target.name), 9))
        except OSError as error:
            raise ConfigError(
                f"this machine has no route to {target.name} ({error}). Run from one of the job's nodes."
            ) from None
        return probe.getsockname()[0]
