"""What a pool's nodes hold in host memory."""

from collections.abc import Iterator

from suite.config.architectures import run_architecture
from suite.config.config import Config
from suite.config.placement import Pool
from suite.memory.communicators import Models, links
from suite.memory.gpus import GIB
from suite.memory.pinned import pinned
from suite.memory.rank import RankEstimate, on_gpus, ranks
from suite.models.hub import config_folder

# Allowances for the processes themselves, in GiB: on CPUs, and with a CUDA build of torch.
_WORKER, _VLLM, _CONTROLLER = (1, 6), (1, 2), (1, 4)
_REWARD, _TOOL = (0.5, 1), (0.125, 0.5)


def host_bytes(config: Config, pool: Pool, nodes: int, pinning: bool = True) -> int:
    """What each of the pool's nodes needs: with or without what pinned buffers add."""
    models = {name: run_architecture(config, config_folder(source)) for name, source in config.models.items()}
    needs = host_needs(config, models, pool, nodes)
    return round(sum(size for name, size in needs.items() if pinning or name != "pinning"))


def host_needs(config: Config, models: Models, pool: Pool, nodes: int) -> dict[str, float]:
    """By use, on the fullest node. Ranks fill the nodes in order, one pipeline stage after another."""
    stages, per_node = ranks(config, models, pool), pool.gpus // nodes
    workers = [stages[rank * len(stages) // pool.gpus] for rank in range(pool.gpus)]
    by_node = (
        dict(_node_needs(config, pool, workers[start : start + per_node], start))
        for start in range(0, pool.gpus, per_node)
    )
    return {name: size for name, size in max(by_node, key=lambda needs: sum(needs.values())).items() if size}


def _node_needs(config: Config, pool: Pool, workers: list[RankEstimate], start: int) -> Iterator[tuple[str, float]]:
    """`start` is the rank of the first of these workers."""
    gpu, vllm = workers[0].gpu, any(own.uses_vllm for own in config.samplers_in(pool).values())
    yield "workers", len(workers) * (_WORKER[gpu] + _VLLM[gpu] * vllm) * GIB
    yield "tensors", 0 if gpu else sum(worker.peak for worker in workers)
    yield "paging", sum(worker.paged for worker in workers)
    if gpu:
        rounding = sum(worker.pinned - worker.paged for worker in workers)
        yield "pinning", max(0, rounding) + len(workers) * _staging(config, pool)
    yield "optimizer", sum(worker.host_optimizer for worker in workers)
    yield "saving", sum(worker.saving(rank) for rank, worker in enumerate(workers, start))
    yield "teacher states", sum(worker.states for worker in workers)
    yield "weights for replicas", _snapshots(config, workers[0], pool, first=start == 0)
    if start == 0 and pool.name == config.pools[0].name and not pool.slurm.plugin_partition:
        yield from controller_needs(config).items()


def controller_needs(config: Config) -> dict[str, float]:
    """With the processes of users' code."""
    gpu = on_gpus(config, config.pools[0])
    rewards, episodes = config.plugin_processes
    return {
        "controller": _CONTROLLER[gpu] * GIB,
        "rewards": rewards * _REWARD[gpu] * GIB,
        "tools": episodes * _TOOL[gpu] * GIB,
    }


def _snapshots(config: Config, worker: RankEstimate, pool: Pool, first: bool) -> float:
    """The trainer's first node has a copy of the trained weights, as has each node that samples."""
    if config.inference or not (config.algorithm.samples and config.has_failover(config.pool("rollout"))):
        return 0
    return worker.trained_bytes if pool.name == "rollout" or (first and pool.name == "train") else 0


def _staging(config: Config, pool: Pool) -> float:
    """A link over gloo has a pinned buffer that grows to a bucket, and torch keeps the ones that it outgrew."""
    if config.runtime.transport != "gloo":
        return 0
    return len(list(links(config, pool))) * 2 * pinned(config.runtime.weight_bucket_bytes)
