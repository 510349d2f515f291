"""How many nodes, GPUs and CPUs, and how much memory, pools need of the nodes that a cluster has."""

import math
from dataclasses import dataclass

from launchers.slurm.cluster import count_gpus
from launchers.slurm.inventory import Inventory, Machine, partition_names
from launchers.slurm.slices import divide
from suite.common.errors import ConfigError
from suite.config.config import Config
from suite.config.placement import Pool
from suite.config.slurm import JOB_KEYS, SlurmSettings, megabytes, seconds
from suite.memory.host_memory import controller_needs, host_bytes

CONTROLLER_CPUS = 2
ASSUMED_GPUS_PER_NODE = 8
_ASSUMED_CPUS_PER_GPU = 4
_MOST_CPUS_PER_GPU = 16


@dataclass(frozen=True, eq=False)
class ResourceRequest:
    """One section of the batch script: equal nodes, for one pool or for several packed ones."""

    pools: tuple[Pool, ...]  # with `nnodes` filled in
    cpus_per_gpu: dict[str, int]  # by pool
    nodes: int
    gpus_per_node: int
    cpus_per_node: int  # with the controller's, in the first request
    mem: str | None  # per node
    mem_wanted: str | None  # the estimate, if no node has that much and `mem` is less
    seconds: int | None  # its time limit, given or the partition's

    @property
    def name(self) -> str:
        return "+".join(pool.name for pool in self.pools)

    @property
    def slurm(self) -> SlurmSettings:
        return self.pools[0].slurm


def size_request(config: Config, pools: list[Pool], inventory: Inventory) -> ResourceRequest:
    slurm = pools[0].slurm
    partitions = [inventory[name] for name in partition_names(inventory, config.pools, slurm) if name in inventory]
    machines = {
        machine.name: machine
        for partition in partitions
        for machine in partition.machines
        if machine.satisfies(slurm.constraint) and (machine.gpus(slurm) or not slurm.counts_gpus)
    }
    sizes = sorted((machine.gpus(slurm) for machine in machines.values() if slurm.counts_gpus), reverse=True)
    nodes = {pool.name: _count_nodes(config, pool, sizes) for pool in pools}
    share = {pool.name: pool.gpus // nodes[pool.name] for pool in pools}
    pools = [pool.model_copy(update={"nnodes": nodes[pool.name]}) for pool in pools]
    gpus, tenants = _pack(config, pools, sizes)

    fitting = [machine for machine in machines.values() if not slurm.counts_gpus or machine.gpus(slurm) >= gpus]
    hosts_controller = pools[0].name == config.pools[0].name and not slurm.plugin_partition
    for_plugins = slurm.plugin_cpus if hosts_controller else 0
    reserved = CONTROLLER_CPUS + for_plugins if hosts_controller else 0
    cpus = {pool.name: pool.slurm.cpus_per_gpu or _cpus_per_gpu(slurm, fitting, gpus, reserved) for pool in pools}
    working = max(sum(cpus[pool.name] * share[pool.name] for pool in node) for node in tenants)
    # On full nodes the controller shares the workers' CPUs.
    total = max(working + for_plugins, min([working + reserved, *(machine.cpus for machine in fitting)]))
    limits = [partition.default_seconds for partition in partitions if partition.default_seconds]
    limit = seconds(slurm.time) if slurm.time else min(limits, default=None)
    mem, mem_wanted = _memory(config, pools, tenants, fitting)
    return ResourceRequest(tuple(pools), cpus, len(tenants), gpus, total, mem, mem_wanted, limit)


def controller_request(config: Config) -> ResourceRequest:
    """A component without GPUs. It comes first, so that the batch step runs there, and with it all of users' code."""
    first = config.pools[0].slurm
    shared = first.model_dump(include={"account", "qos", "job_name", *JOB_KEYS})
    slurm = SlurmSettings(**shared, partition=first.plugin_partition, gpu_type="none", mem=first.plugin_mem)
    pool = Pool(roles=("controller",), gpus=1, nnodes=1, slurm=slurm)
    estimate = f"{math.ceil(sum(controller_needs(config).values()) / 2**30)}G"
    mem = None if slurm.mem == "none" else slurm.mem or estimate
    cpus = CONTROLLER_CPUS + first.plugin_cpus
    return ResourceRequest(
        (pool,), {pool.name: cpus}, 1, 0, cpus, mem, None, seconds(first.time) if first.time else None
    )


def _most_gpus(pool: Pool, sizes: list[int]) -> int:
    return pool.slurm.gpus_per_node or max(sizes, default=ASSUMED_GPUS_PER_NODE)


def _count_nodes(config: Config, pool: Pool, sizes: list[int]) -> int:
    """The fewest of which the cluster has enough. `sizes` are its nodes' GPUs, the largest first."""
    most = pool.gpus if pool.nnodes and not sizes else _most_gpus(pool, sizes)
    if counts := [count for count in config.node_counts(pool) if pool.gpus // count <= most]:
        return next((n for n in counts if n <= len(sizes) and sizes[n - 1] >= pool.gpus // n), counts[0])
    fix = (
        "Raise `nnodes`, or leave it out"
        if pool.nnodes
        else "A tensor-parallel group stays on one node: lower its size"
    )
    raise ConfigError(
        f"{config.name}: the {pool.gpus} GPUs of the {pool.name} pool do not fit nodes of {most} GPUs. {fix}."
    )


def _pack(config: Config, pools: list[Pool], sizes: list[int]) -> tuple[int, list[list[Pool]]]:
    """The GPUs per node, and the pools on each: the fewest nodes, then the fewest GPUs."""
    counts = [pool.nnodes or 1 for pool in pools]
    least = max(pool.gpus // count for pool, count in zip(pools, counts, strict=True))
    most = max(least, min(_most_gpus(pool, sizes) for pool in pools))
    shapes = ((nodes, gpus) for nodes in range(max(counts), sum(counts) + 1) for gpus in range(least, most + 1))
    return next((gpus, tenants) for nodes, gpus in shapes if (tenants := divide(config, pools, nodes, gpus)))


def _cpus_per_gpu(slurm: SlurmSettings, machines: list[Machine], gpus: int, reserved: int) -> int:
    """A GPU's share of the poorest node that could be granted."""
    if slurm.gpu_type == "none":
        return 1
    shares = [(machine.cpus - reserved) // max(gpus, count_gpus(machine.gres)) for machine in machines]
    return min(max(1, min(shares, default=_ASSUMED_CPUS_PER_GPU)), _MOST_CPUS_PER_GPU)


def _memory(
    config: Config, pools: list[Pool], tenants: list[list[Pool]], machines: list[Machine]
) -> tuple[str | None, str | None]:
    """What to ask of each node, and the estimate if that is more."""
    given = {pool.slurm.mem for pool in pools if pool.slurm.mem}
    if len(given) > 1:
        problem = f"packed pools share their nodes, but `slurm.mem` is {' and '.join(sorted(given))}"
        raise ConfigError(f"{config.name}: {problem}. Set it once, to what a node needs for all of them.")
    if "none" in given or (machines and not given and not any(machine.megabytes for machine in machines)):
        return None, None
    if given:
        return given.pop(), None

    def estimate(pinning: bool) -> str:
        needs = {pool.name: host_bytes(config, config.pool(pool.name), pool.nnodes or 1, pinning) for pool in pools}
        fullest = max(sum(needs[pool.name] for pool in node) for node in tenants)
        return f"{math.ceil(fullest / 2**30)}G"

    wanted = estimate(pinning=True)
    most = max((machine.megabytes or 0 for machine in machines), default=0)
    if 0 < most < megabytes(wanted) and megabytes(estimate(pinning=False)) <= most:
        return f"{most}M", wanted  # how pinned buffers round up is too uncertain to refuse a job for
    return wanted, None
