"""What the cluster has: its partitions with their limits, and their nodes."""

import os
import re
from collections.abc import Sequence
from dataclasses import dataclass

from launchers.slurm.cluster import ask, count_gpus
from suite.common.errors import RunError
from suite.config.placement import Pool
from suite.config.slurm import SlurmSettings, seconds


@dataclass(frozen=True)
class Machine:
    """A node as a whole, as far as jobs of one partition can have it."""

    name: str
    cpus: int
    megabytes: int | None  # None where the site does not count memory
    gres: str
    features: frozenset[str]
    up: bool

    def gpus(self, slurm: SlurmSettings) -> int:
        """Those of the type that `slurm` asks for."""
        if slurm.gpu_request == "constraint":
            return count_gpus(self.gres) if slurm.gpu_type in (None, *self.features) else 0
        return count_gpus(self.gres, slurm.gpu_type)

    def satisfies(self, constraint: str | None) -> bool:
        """Expressions beyond a&b and a|b are left to sbatch."""
        if not constraint or re.search(r"[][()*]", constraint) or ("|" in constraint and re.search("[&,]", constraint)):
            return True
        return any(self.features.issuperset(re.split("[&,]", choice)) for choice in constraint.split("|"))


@dataclass(frozen=True)
class Partition:
    name: str
    default: bool
    state: str
    tier: int
    min_nodes: int
    max_nodes: int | None
    max_seconds: int | None
    default_seconds: int | None
    allowed_qos: tuple[str, ...]  # none: all
    machines: tuple[Machine, ...]


Inventory = dict[str, Partition]


def read_inventory() -> Inventory:
    """Empty if Slurm does not answer, or hides its nodes."""
    try:
        partitions, nodes = _records("partitions"), _records("nodes")
    except RunError:
        return {}
    if not any("NodeName" in node for node in nodes):
        return {}
    return {fields["PartitionName"]: _partition(fields, nodes) for fields in partitions if "PartitionName" in fields}


def partition_names(inventory: Inventory, pools: Sequence[Pool], slurm: SlurmSettings) -> list[str]:
    """Those in which Slurm may place a request. As for sbatch, the environment can name them."""
    inherited = None if any(pool.slurm.partition for pool in pools) else os.environ.get("SBATCH_PARTITION")
    named = slurm.partition or inherited
    return named.split(",") if named else [name for name, partition in inventory.items() if partition.default]


def _records(kind: str) -> list[dict[str, str]]:
    """The text format, since the JSON one changes with each release. Free text comes last, so first values count."""
    lines = ask("scontrol", "--oneliner", "--all", "show", kind, timeout=20).splitlines()
    return [dict(reversed(re.findall(r"(?:^| )(\w+)=(\S*)", line))) for line in lines]


def _partition(fields: dict[str, str], nodes: list[dict[str, str]]) -> Partition:
    name, limit, qos = fields["PartitionName"], _time(fields.get("MaxTime")), fields.get("AllowQos", "ALL")
    return Partition(
        name=name,
        default=fields.get("Default") == "YES",
        state=fields.get("State", "UP"),
        tier=_number(fields.get("PriorityTier")) or 0,
        min_nodes=_number(fields.get("MinNodes")) or 0,
        max_nodes=_number(fields.get("MaxNodes")),
        max_seconds=limit,
        default_seconds=_time(fields.get("DefaultTime")) or limit,
        allowed_qos=() if qos == "ALL" else tuple(qos.split(",")),
        machines=tuple(_machine(node, fields) for node in nodes if name in node.get("Partitions", "").split(",")),
    )


def _machine(node: dict[str, str], partition: dict[str, str]) -> Machine:
    cpus = _number(node.get("CPUEfctv")) or _number(node.get("CPUTot")) or 1
    memory = (_number(node.get("RealMemory")) or 1) - (_number(node.get("MemSpecLimit")) or 0)
    return Machine(
        name=node["NodeName"],
        cpus=min(cpus, _number(partition.get("MaxCPUsPerNode")) or cpus),
        megabytes=min(memory, _number(partition.get("MaxMemPerNode")) or memory) if memory > 1 else None,
        gres=node.get("Gres", ""),
        features=frozenset(node.get("AvailableFeatures", "").split(",")) - {"", "(null)"},
        up=not re.search(r"(?<!POWERED_)(?<!POWER_)(?<!POWERING_)DOWN|DRAIN|FAIL", node.get("State", "")),
    )


def _number(text: str | None) -> int | None:
    return int(text) if text and text.isdigit() else None


def _time(text: str | None) -> int | None:
    return seconds(text) if text and text[0].isdigit() else None
