"""Which pools share a component of the job, and which GPUs of its nodes each of them takes."""

from collections.abc import Mapping, Sequence

from suite.config.config import Config
from suite.config.placement import Pool

_HARDWARE = ("account", "partition", "qos", "reservation", "constraint", "gpu_type", "gpu_request", "sbatch_options")


def packed(pools: Sequence[Pool]) -> list[list[Pool]]:
    """The pools of each component: one, or with `slurm.pack` all those that ask for the same hardware."""
    groups: dict[object, list[Pool]] = {}
    for pool in pools:
        key = tuple(getattr(pool.slurm, name) for name in _HARDWARE) if pool.slurm.pack else pool.name
        groups.setdefault(key, []).append(pool)
    return list(groups.values())


def choose_nodes(config: Config, pool: Pool, free: Mapping[str, int]) -> list[str] | None:
    """The fewest nodes that can each give the pool equally many of their free GPUs, the fullest first."""
    for count in config.node_counts(pool):
        roomy = sorted((node for node in free if free[node] >= pool.gpus // count), key=free.__getitem__)
        if len(roomy) >= count:
            return roomy[:count]
    return None


def divide(config: Config, pools: Sequence[Pool], nodes: int, gpus: int) -> list[list[Pool]] | None:
    """The pools on each of `nodes` nodes with `gpus` GPUs, if they fit."""
    free = dict.fromkeys(map(str, range(nodes)), gpus)
    tenants: dict[str, list[Pool]] = {node: [] for node in free}
    for pool in pools:
        if not (chosen := choose_nodes(config, pool, free)):
            return None
        for node in chosen:
            free[node] -= pool.gpus // len(chosen)
            tenants[node].append(pool)
    return list(tenants.values())
