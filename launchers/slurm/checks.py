"""Every check of a job against the cluster. sbatch queues many jobs that can never start, even with --test-only.

A new check goes in `_check_partition_limits`, `_node_demands`, or, if it only warns, `_doubts`.
"""

import itertools
import os
import re
import subprocess
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

from launchers.slurm.inventory import Inventory, Machine, Partition, partition_names, read_inventory
from launchers.slurm.sizing import ResourceRequest
from suite.common.errors import ConfigError
from suite.config.config import Config
from suite.config.placement import Pool
from suite.config.slurm import clock, megabytes


class _Unfit(Exception):
    """Why a partition cannot hold a request, and the fix."""


class _Demand(NamedTuple):
    met_by: Callable[[Machine], bool]
    text: str
    offer: str  # what the partition has instead
    fix: str


def check_request(config: Config, job: list[ResourceRequest]) -> None:
    if not config.pools[0].slurm.check or not (inventory := read_inventory()):
        return
    for pool in config.pools:
        _check_python(config, pool)
    try:
        machines = {request: _machines(config, request, inventory) for request in job}
        _check_enough_nodes_for_all(machines)
    except _Unfit as problem:
        raise ConfigError(
            f"{config.name}: this job could never start: {problem}\n"
            "If the site's own rules would let it, such as a QOS that lifts a limit, set `slurm.check: false`."
        ) from None
    for note in _doubts(config, machines, inventory):
        print(f"Note: {note}", file=sys.stderr)


def _check_python(config: Config, pool: Pool) -> None:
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


def _doubts(config: Config, machines: dict[ResourceRequest, set[Machine]], inventory: Inventory) -> Iterator[str]:
    """Slurm places components one by one, by their partitions' priority, and never takes a choice back."""

    def tier(request: ResourceRequest) -> int:
        return max(inventory[name].tier for name in partition_names(inventory, config.pools, request.slurm))

    order = sorted(machines, key=tier, reverse=True)
    names = {request: {machine.name for machine in machines[request]} for request in order}
    for index, request in enumerate(order):
        wanted = f"the {request.name} pool needs {_nodes(request.nodes)}"
        if (up := sum(machine.up for machine in machines[request])) < request.nodes:
            yield f"{wanted}, and only {up} of those that suit it are in service now."
        if request.mem_wanted:
            yield (
                f"the {request.name} pool may need {request.mem_wanted} of memory with its pinned buffers, and its "
                f"nodes have {request.mem}. If it runs out, set `sleep_level: 2`, offload less, or use more `nnodes`."
            )
        rivals = {other.name: min(other.nodes, len(names[other] & names[request])) for other in order[:index]}
        if len(names[request]) - sum(rivals.values()) < request.nodes:
            yield (
                f"{wanted}, which Slurm may give to {_list(filter(rivals.get, rivals), ' or ')} first. "
                "The job would then never start. Keep them apart with `slurm.partition`, `gpu_type` or `constraint`."
            )


def _machines(config: Config, request: ResourceRequest, inventory: Inventory) -> set[Machine]:
    """All that the request could be given."""
    names = partition_names(inventory, config.pools, request.slurm)
    for name in names or [""]:
        if name not in inventory:
            problem = f"there is no partition {name}" if name else "the cluster has no default partition"
            raise _Unfit(f"{problem}. Set `slurm.partition` of the {request.name} pool to one of {_list(inventory)}.")
    usable: dict[str, list[Machine]] = {}
    problems: dict[str, _Unfit] = {}
    for name, partition in inventory.items():
        try:
            _check_partition_limits(request, partition)
            usable[name] = _suitable(request, partition)
        except _Unfit as problem:
            problems[name] = problem
    if not usable.keys() & set(names):
        elsewhere = f" It would fit `slurm.partition` {_list(usable, ' or ')}." if usable else ""
        raise _Unfit(f"the {request.name} pool {problems[names[0]]}{elsewhere}")
    return set({machine.name: machine for name in names for machine in usable.get(name, ())}.values())


def _check_partition_limits(request: ResourceRequest, partition: Partition) -> None:
    slurm, where = request.slurm, f"the partition {partition.name}"
    if partition.state in ("INACTIVE", "DRAIN"):
        raise _Unfit(f"asks for {where}, which takes no jobs now ({partition.state}). Choose another.")
    if slurm.qos and partition.allowed_qos and slurm.qos not in partition.allowed_qos:
        raise _Unfit(f"has `slurm.qos: {slurm.qos}`, but {where} allows {_list(partition.allowed_qos)}. Choose one.")
    if slurm.time and request.seconds and partition.max_seconds and request.seconds > partition.max_seconds:
        problem = f"has `slurm.time: {slurm.time}`, but {where} allows {clock(partition.max_seconds)}"
        raise _Unfit(f"{problem}. Lower it: a run saves at its limit and goes on in the next job.")
    if not slurm.time and (limit := partition.default_seconds) and (slurm.signal_lead or 0) >= limit:
        problem = f"has `slurm.signal_lead: {slurm.signal_lead}`, but jobs in {where} last {limit} s by default"
        raise _Unfit(f"{problem}. Lower it, or set `slurm.time`.")
    if partition.max_nodes is not None and request.nodes > partition.max_nodes:
        problem = f"needs {_nodes(request.nodes)}, but {where} allows a job {partition.max_nodes}"
        raise _Unfit(f"{problem}. Lower `gpus` or `nnodes`.")
    if request.nodes < partition.min_nodes:
        problem = f"needs {_nodes(request.nodes)}, but {where} takes jobs of {partition.min_nodes} or more"
        raise _Unfit(f"{problem}. Raise `nnodes`.")


def _suitable(request: ResourceRequest, partition: Partition) -> list[Machine]:
    """Narrow the partition's nodes by one demand after another, and name the one that leaves too few."""
    machines = list(partition.machines)
    for demand in _node_demands(request, partition.machines):
        machines = list(filter(demand.met_by, machines))
        problem = f"needs {_nodes(request.nodes)} with {demand.text}, but the partition {partition.name} has"
        if not machines:
            raise _Unfit(f"{problem} none ({demand.offer}). {demand.fix.capitalize()}.")
        if len(machines) < request.nodes:
            raise _Unfit(f"{problem} only {len(machines)}. Lower `gpus` or `nnodes`.")
    return machines


def _node_demands(request: ResourceRequest, machines: Sequence[Machine]) -> Iterator[_Demand]:
    slurm, cpus = request.slurm, request.cpus_per_node
    features = f"its features: {_list(feature for machine in machines for feature in machine.features)}"
    if constraint := slurm.constraint:
        yield _Demand(lambda machine: machine.satisfies(constraint), constraint, features, "change `slurm.constraint`")
    if slurm.counts_gpus:
        kinds = _list(kind for machine in machines for kind in re.findall(r"\bgpu:[^,(]+", machine.gres))
        has_some = any(machine.gpus(slurm) for machine in machines)
        yield _Demand(
            lambda machine: machine.gpus(slurm) >= request.gpus_per_node,
            " ".join(filter(None, [str(request.gpus_per_node), slurm.gpu_type, "GPUs"])),
            f"its GPUs: {kinds}; {features}",
            "lower `slurm.gpus_per_node`" if has_some else "change `slurm.gpu_type` or `slurm.gpu_request`",
        )
    most = f"the most is {max((machine.cpus for machine in machines), default=0)}"
    yield _Demand(lambda machine: machine.cpus >= cpus, f"{cpus} CPUs", most, "lower `slurm.cpus_per_gpu`")
    if mem := request.mem:
        given = any(pool.slurm.mem for pool in request.pools)
        yield _Demand(
            lambda machine: (machine.megabytes or 0) >= megabytes(mem),
            f"{mem} of memory" if given else f"{mem} of memory by the estimate of `plan`",
            f"the most is {max(machine.megabytes or 0 for machine in machines)}M",
            "lower `slurm.mem`" if given else "use more `nnodes`, offload less, or set `slurm.mem` yourself",
        )


def _check_enough_nodes_for_all(machines: dict[ResourceRequest, set[Machine]]) -> None:
    """Components never share a node. They all get their own exactly if every subset of them has enough (Hall)."""
    for size in range(2, len(machines) + 1):
        for some in itertools.combinations(machines, size):
            needed = sum(request.nodes for request in some)
            if (have := len({machine.name for request in some for machine in machines[request]})) < needed:
                raise _Unfit(
                    f"the pools {' and '.join(request.name for request in some)} need {needed} nodes, since components "
                    f"of a job never share one, but only {have} suit them. Give them the same hardware and "
                    "`slurm.pack: true`, colocate the roles, or choose another `slurm.partition` for one."
                )


def _nodes(count: int) -> str:
    return "1 node" if count == 1 else f"{count} nodes"


def _list(names: Iterable[str], separator: str = ", ") -> str:
    return separator.join(sorted(set(names))) or "none"
