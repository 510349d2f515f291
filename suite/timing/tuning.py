"""The split of the GPUs, the lag and the token budget with which a step is estimated to be shortest."""

import itertools
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from suite.config.changes import Changes, overrides, with_changes
from suite.config.config import Config
from suite.config.placement import Pool
from suite.memory.communicators import Models
from suite.memory.fit import fits
from suite.memory.gpus import sizes_of
from suite.timing.step import pool_phases, step_seconds

_LEAST_GAIN = 1.1  # the estimate is too rough to advise on less
_PRICE = 1.03  # what each further change must gain
_BUDGETS = (4096, 8192, 16_384, 32_768)
_SIZES_TRIED = 16  # of each pool, beyond one node


class Tuning(NamedTuple):
    overrides: list[str]
    seconds: float


class _Option(NamedTuple):
    """One way to set up one pool."""

    changes: Changes
    busy: float


def tune(config: Config, models: Models, nodes: Mapping[str, int]) -> Tuning | None:
    """None if little is to be gained. `nodes` has, by pool, the most GPUs of a node. The GPUs stay as many in all."""
    pools = config.pools
    current = [_option(config, models, pool, nodes[pool.name], {"gpus": pool.gpus}) for pool in pools]
    timed = [pool for pool, option in zip(pools, current, strict=True) if option.busy and sizes_of(pool.slurm)]
    choices = [
        [option, *(_others(config, models, pool, nodes[pool.name], timed) if pool in timed else ())]
        for pool, option in zip(pools, current, strict=True)
    ]

    def seconds(options: tuple[_Option, ...], ahead: int) -> float:
        return step_seconds((option.busy for option in options), ahead)

    def price(choice: tuple[tuple[_Option, ...], int]) -> float:
        options, ahead = choice
        resized = any(option.changes["gpus"] != pool.gpus for pool, option in zip(pools, options, strict=True))
        budget = "max_tokens_per_microbatch" in options[0].changes
        return seconds(options, ahead) * _PRICE ** (resized + budget + ahead - config.batches_ahead)

    splits = (options for options in itertools.product(*choices) if _same_gpus(pools, options))
    best, ahead = min(itertools.product(splits, _batches_ahead(config)), key=price)
    if _LEAST_GAIN * seconds(best, ahead) > seconds(tuple(current), config.batches_ahead):
        return None
    found = [text for pool, option in zip(pools, best, strict=True) for text in overrides(config, pool, option.changes)]
    if ahead != config.batches_ahead:
        found.append(f"rollout.max_lag={(ahead + 1) * config.algorithm.steps_per_batch - 1}")
    return Tuning(found, seconds(best, ahead))


def _option(config: Config, models: Models, pool: Pool, node: int, changes: Changes) -> _Option:
    changed, resized = with_changes(config, pool, changes)
    return _Option(changes, sum(pool_phases(changed, models, resized, node).values()))


def _others(config: Config, models: Models, pool: Pool, node: int, timed: list[Pool]) -> Iterator[_Option]:
    """Those that fit: for each number of GPUs, with the present budget and with a faster one."""
    size = min(sizes_of(pool.slurm))
    for gpus in _sizes(config, pool, node, timed):
        resize: Changes = {"gpus": gpus}
        if pool.nnodes and gpus != pool.gpus:
            resize["nnodes"] = -(-gpus // node)
        for changes in (resize, *(resize | budget for budget in _budgets(config, pool))):
            if fits(config, models, pool, changes, size):
                yield _option(config, models, pool, node, changes)


def _budgets(config: Config, pool: Pool) -> list[Changes]:
    """Without `max_length`, the budget is also the guess at the rows' length, so it cannot be judged."""
    if pool.name != "train" or not config.data.max_length:
        return []
    return [{"max_tokens_per_microbatch": each} for each in _BUDGETS if each != config.batch.max_tokens_per_microbatch]


def _sizes(config: Config, pool: Pool, node: int, timed: list[Pool]) -> list[int]:
    """Part of a node or whole nodes, which the pool's layout and the batch divide. Only like GPUs are traded."""
    alike = [other.gpus for other in timed if _kind(other) == _kind(pool)]
    if len(alike) == 1:
        return [pool.gpus]
    stride = node * max(1, sum(alike) // (node * _SIZES_TRIED))
    candidates = {pool.gpus, *range(1, node), *range(stride, sum(alike), stride)}
    return [gpus for gpus in sorted(candidates) if gpus < sum(alike) and _divides(config, pool, gpus)]


def _divides(config: Config, pool: Pool, gpus: int) -> bool:
    if "rollout" in pool.roles and gpus % config.replica_size:
        return False
    if not (layout := config.pool_layout(pool)):
        return True
    if gpus % (layout.tp * layout.pp * layout.cp) or gpus % (layout.ep * layout.pp):
        return False
    multiple = layout.dp(gpus) * (config.batch.micro_batch_size or 1)
    return pool.name != "train" or config.batch.global_batch_size % multiple == 0


def _kind(pool: Pool) -> tuple[object, ...]:
    return pool.slurm.gpu_type, pool.slurm.gpu_memory_gb


def _same_gpus(pools: tuple[Pool, ...], options: tuple[_Option, ...]) -> bool:
    gained = dict.fromkeys(map(_kind, pools), 0)
    for pool, option in zip(pools, options, strict=True):
        gained[_kind(pool)] += option.changes["gpus"] - pool.gpus
    return not any(gained.values())


def _batches_ahead(config: Config) -> range:
    """A lag helps where the samplers have a pool of their own, and at most until every pool has a batch."""
    now = config.batches_ahead
    if config.teacher_pool_samples or not any(pool.roles == ("rollout",) for pool in config.pools):
        return range(now, now + 1)
    return range(now, max(now + 1, len(config.pools)))
