"""Workers as job steps in the current allocation: one step per pool or replica, which every site allows."""

import collections
import contextlib
import os
import secrets
import socket
import time
from collections.abc import Sequence

import psutil
from msgspec.structs import replace

from launchers.slurm import cluster
from launchers.slurm.cluster import Node
from launchers.slurm.sizing import ASSUMED_GPUS_PER_NODE
from launchers.slurm.slices import choose_nodes, packed
from launchers.start.environment import POOL_VARIABLES, on_node, worker_command
from launchers.start.local import spawn
from suite.common.errors import ConfigError, RunError
from suite.config.config import Config
from suite.config.placement import Pool
from suite.rpc.launcher import Process, Ticket

# srun takes these as options, but they describe the whole allocation, or another of its components.
_INHERITED = (
    *("SLURM_NTASKS", "SLURM_NPROCS", "SLURM_NNODES", "SLURM_CPUS_PER_", "SLURM_MEM_PER_", "SLURM_GPU", "SLURM_HINT"),
    *("SLURM_TRES_", "SLURM_CPU_BIND", "SLURM_DISTRIBUTION", "SLURM_EXPORT_ENV", "SRUN_CPUS_PER_TASK", "SLURM_EXACT"),
)
# When a worker dies, --kill-on-bad-exit=1 would send its peers SIGTERM, which they report as a preemption. The
# controller ends them itself; srun's wait is for a worker that dies before it has connected.
_AFTER_A_DEATH = "--kill-on-bad-exit=0", "--wait=5"
_DYING_SECONDS = 60


def step_options(job_id: str, nodes: Sequence[Node], component: int | None) -> list[str]:
    """For a step that shares all that the job holds on these nodes. With no --cpus-per-task it gets all the CPUs."""
    visible = min(node.gpus for node in nodes)
    return [
        f"--jobid={job_id}",
        # Left out, it would be the job's request, which may be per task or for all nodes together.
        *([f"--gres=gpu:{visible}"] if visible else []),
        *([] if component is None else [f"--het-group={component}"]),
        *(f"--nodelist={','.join(node.name for node in nodes)}", f"--nodes={len(nodes)}"),
        *("--overlap", "--overcommit", "--cpu-bind=none", "--export=ALL"),
    ]


def step_environment() -> dict[str, str]:
    return {name: value for name, value in os.environ.items() if not name.startswith((*_INHERITED, POOL_VARIABLES))}


class SrunLauncher:
    """Each pool has a component of the job, or pools that share one take disjoint GPUs of its nodes."""

    def __init__(self, config: Config, job_id: str) -> None:
        self.job_id: str | None = job_id
        self._places: dict[str, tuple[list[Node], int | None]] = {}  # each pool's nodes, and its component
        self._first_gpus: dict[tuple[str, str], int] = {}
        self._steps: dict[tuple[str, range], str] = {}  # the name of the last step of a pool's ranks
        components = cluster.job_components(job_id)
        taken = collections.Counter[str]()  # GPUs, by node
        chosen: dict[str, list[Node]] = {}  # by pool
        for pool, index in zip(config.pools, _component_indices(config, job_id, len(components)), strict=True):
            nodes = chosen[pool.name] = _choose_nodes(config, pool, components[index], taken)
            per_node = pool.gpus // len(nodes)
            few = [node for node in nodes if node.cpus < taken[node.name] + per_node]
            if few and _needs_gpus(config, pool):
                problem = f"job {job_id} has {few[0].cpus} CPUs on {few[0].name}, fewer than its workers there"
                raise ConfigError(f"{config.name}: {problem}. Allocate with --cpus-per-gpu=4 or more.")
            self._first_gpus |= {(pool.name, node.name): taken[node.name] for node in nodes}
            taken.update({node.name: per_node for node in nodes})
            self._places[pool.name] = nodes, index if len(components) > 1 else None
        cpus = {node.name: node.cpus for nodes in components for node in nodes}
        if not config.pools[0].slurm.plugin_partition:
            cpus[components[0][0].name] -= config.pools[0].slurm.plugin_cpus
        self._threads = {
            name: min(cpus[each.name] // taken[each.name] for each in nodes) for name, nodes in chosen.items()
        }
        self.address = _listening_address(config, [node for nodes in components for node in nodes])
        self._interface = config.pools[0].slurm.interface

    @property
    def outside_address(self) -> str:
        """A job on one node keeps to loopback, which no other job's node reaches."""
        if self.address != "127.0.0.1":
            return self.address
        return _addresses().get(self._interface or "") or socket.gethostbyname(cluster.node_address(_this_node()))

    def start(self, pool: Pool, ticket: Ticket, ranks: range) -> list[Process]:
        assert self.job_id
        if (pool.name, ranks) in self._steps:
            _end_step(self._steps[pool.name, ranks])
        name = self._steps[pool.name, ranks] = f"{pool.name}-{secrets.token_hex(4)}"
        nodes, component = self._places[pool.name]
        per_node = pool.gpus // len(nodes)
        options = [
            f"--job-name={name}",
            *step_options(self.job_id, nodes[ranks[0] // per_node : ranks[-1] // per_node + 1], component),
            *(f"--ntasks={len(ranks)}", f"--ntasks-per-node={min(per_node, len(ranks))}", "--distribution=block"),
            *_AFTER_A_DEATH,
            *pool.slurm.srun_options,
        ]
        worker, variables = on_node(pool, worker_command(pool))
        ticket = replace(ticket, first_local_rank=ranks.start % per_node)
        threads = min(self._threads[pool.name], 16)
        return [spawn(["srun", *options, *worker], ticket, threads, step_environment() | variables)]

    def first_gpu(self, pool: Pool, node: str) -> int:
        return self._first_gpus[pool.name, node]


def _end_step(name: str) -> None:
    """Steps overlap, so an old one delays no new one. But a frozen worker of it would keep its GPU's memory."""
    deadline = time.monotonic() + _DYING_SECONDS
    with contextlib.suppress(RunError):  # it has just ended, or slurmctld is busy
        if steps := cluster.named_steps(name):
            cluster.ask("scancel", "--signal=KILL", *steps)
        while steps and time.monotonic() < deadline:
            time.sleep(0.5)
            steps = cluster.named_steps(name)


def _component_indices(config: Config, job_id: str, count: int) -> list[int]:
    """The component of each pool."""
    groups = packed(config.pools)
    if config.pools[0].slurm.plugin_partition and count == len(groups) + 1:
        groups.insert(0, [])  # the controller's own
    if count == len(groups):
        return [next(index for index, group in enumerate(groups) if pool in group) for pool in config.pools]
    if 1 < count < len(config.pools):
        problem = f"{config.name} has {len(config.pools)} pools, but job {job_id} has {count} components"
        raise ConfigError(f"{problem}. Allocate one per pool, or a single one for all.")
    return [index % count for index in range(len(config.pools))]


def _needs_gpus(config: Config, pool: Pool) -> bool:
    return config.runtime.device != "cpu" and pool.slurm.gpu_type != "none"


def _choose_nodes(config: Config, pool: Pool, nodes: Sequence[Node], taken: collections.Counter[str]) -> list[Node]:
    uncounted = 0 if pool.slurm.counts_gpus else pool.slurm.gpus_per_node or ASSUMED_GPUS_PER_NODE
    free = {node.name: (node.gpus or uncounted) - taken[node.name] for node in nodes}
    chosen = choose_nodes(config, pool, free)
    if not chosen and not _needs_gpus(config, pool):  # CPU ranks may crowd, so they go to the emptiest nodes
        chosen = choose_nodes(config, pool, {node.name: pool.gpus + taken[node.name] for node in nodes})
    if chosen:
        return [node for node in nodes if node.name in chosen]
    listing = ", ".join(f"{max(0, count)} on {name}" for name, count in free.items())
    wanted = f"{pool.gpus} GPUs" + (f" on {pool.nnodes} nodes" if pool.nnodes else ", equally many on each node")
    raise ConfigError(
        f"{config.name}: the {pool.name} pool needs {wanted}, but this allocation has free: {listing}. "
        "Allocate more, lower `gpus`, or set `device: cpu` to train without GPUs."
    )


def _this_node() -> str:
    return os.environ.get("SLURMD_NODENAME") or socket.gethostname().partition(".")[0]


def _addresses() -> dict[str, str]:
    """This machine's, by interface."""
    return {
        name: entry.address
        for name, entries in psutil.net_if_addrs().items()
        for entry in reversed(entries)
        if entry.family == socket.AF_INET
    }


def _listening_address(config: Config, nodes: Sequence[Node]) -> str:
    """This machine's address on the interface that all pools name, or on the network that leads to their nodes."""
    here = _this_node()
    target = next((node for node in nodes if node.name != here), None)
    if target is None:
        return "127.0.0.1"
    interface = config.pools[0].slurm.interface
    if interface and all(pool.slurm.interface == interface for pool in config.pools):
        addresses = _addresses()
        if interface in addresses:
            return addresses[interface]
        if any(node.name == here for node in nodes):  # a login node may well lack it
            problem = f"`slurm.interface: {interface}` has no IPv4 address on {here}"
            raise ConfigError(f"{config.name}: {problem}. Choose from {', '.join(addresses)}.")
    with socket.socket(type=socket.SOCK_DGRAM) as probe:
        try:
            probe.connect((cluster.node_address(target.name), 9))  # this sends no packet
        except OSError as error:
            fix = "Run from one of the job's nodes: `slurm.shell_on_node: true` opens `hetsuite shell` there"
            raise ConfigError(f"this machine has no route to {target.name} ({error}). {fix}.") from None
        return probe.getsockname()[0]
