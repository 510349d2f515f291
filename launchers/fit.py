"""Whether a pool's GPUs can hold its work, and the cheapest change that makes them."""

import itertools
import math
import shlex
from collections.abc import Iterator
from typing import Any

from launchers.gpus import OVERHEAD, USABLE, sizes_of
from launchers.memory import GIB, Models, device_peaks, on_gpus, ranks
from suite.config.config import Config
from suite.config.parallel import ENDS, SIZES, layout_problem
from suite.config.placement import Pool
from suite.config.sections import Layout

Changes = dict[str, Any]  # keys and their new values; `gpus` is the pool's

_GPUS_PER_NODE = 8
_PAGED = {
    "offload_model": "train",
    "offload_optimizer": "train",
    "offload_teacher_model": "teacher",
    "sleep_level": "rollout",
}


def needed(peak: float) -> float:
    """The size of the GPU that holds this many bytes of tensors."""
    return peak / USABLE + OVERHEAD


def advice(config: Config, models: Models, pool: Pool, gpus_per_node: int) -> tuple[str, list[str]] | None:
    """A warning and the overrides that answer it, unless the pool fits or the size of its GPUs is unknown."""
    sizes = sizes_of(pool.slurm) if on_gpus(config, pool) else ()
    phase, peak = max(device_peaks(ranks(config, models, pool)).items(), key=lambda item: item[1])
    if not sizes or needed(peak) <= sizes[0]:
        return None
    problem = f"The {pool.name} pool needs {needed(peak) / GIB:.0f} GiB per GPU in its {phase} phase, but"
    name, size = pool.slurm.gpu_type or "its GPU", f"{sizes[-1] / GIB:.0f} GiB"
    if needed(peak) <= sizes[-1]:
        return f"{problem} only the larger kind of {name} has that. If yours has {size}, set `slurm.gpu_memory_gb`.", []
    changes = _cheapest(config, models, pool, gpus_per_node, sizes[-1])
    if changes is None:
        fix = "No layout on up to 16 times the GPUs fits. Lower `max_length` or `max_completion_length`, or use LoRA."
        return f"{problem} {name} has {size}. {fix}", []
    overrides = list(_overrides(config, pool, changes))
    return f"{problem} {name} has {size}. This fits: {shlex.join(overrides)}", overrides


def _cheapest(config: Config, models: Models, pool: Pool, per_node: int, size: int) -> Changes | None:
    """On the fewest GPUs, the layout that is likely to cost the least time."""
    for gpus in (pool.gpus << doubling for doubling in range(5)):
        node = per_node if pool.gpus > per_node or pool.nnodes else pool.slurm.gpus_per_node or _GPUS_PER_NODE
        if gpus % (node := min(node, gpus)):
            node = per_node
        sampler = _smallest_sampler(config, models, pool, node, size)
        if sampler is None:
            continue
        for layout in _layouts(config, models, pool, gpus, node):
            changes = {"gpus": gpus, "nnodes": pool.nnodes and gpus // node} | sampler | layout
            thriftiest = changes | _savings(config, pool)[-1]
            if _fits(config, models, pool, thriftiest, size):
                tries = (changes | saving for saving in _savings(config, pool))
                return next(each for each in tries if _fits(config, models, pool, each, size))
    return None


def _smallest_sampler(config: Config, models: Models, pool: Pool, per_node: int, size: int) -> Changes | None:
    """Only vLLM can split the sampler's weights."""
    if "rollout" not in pool.roles:
        return {}
    alone = pool.model_copy(update={"roles": ("rollout",)})
    splits = [
        tp for tp in range(config.replica_size + 1, per_node + 1) if per_node % tp == models["policy"].heads % tp == 0
    ]
    share: Changes = {"vllm_gpu_memory_utilization": None}
    tries = [{}, share, *(share | {"use_vllm": True, "vllm_tensor_parallel_size": tp} for tp in splits)]
    return next((changes for changes in tries if _fits(config, models, alone, changes, size)), None)


def _layouts(config: Config, models: Models, pool: Pool, gpus: int, per_node: int) -> Iterator[Changes]:
    """Valid ones, the likely fastest first."""
    if (current := config.pool_layout(pool)) is None:
        yield {}
        return
    teachers = config.algorithm.teachers
    held = [model for name, model in models.items() if ("teacher" if name in teachers else "train") in pool.roles]
    divisors = [size for size in range(1, gpus + 1) if gpus % size == 0]
    recompute = {current.recompute_granularity, *["full"] * (pool.name == "train")}
    options = []
    for tp, pp, cp, granularity in itertools.product(divisors, divisors, (1, 2, 4, 8), recompute):
        if not (gpus % (tp * pp * cp) or per_node % tp):
            cost = 0.1 * math.log2(tp) + 0.12 * math.log2(pp) + 0.15 * math.log2(cp) + 0.3 * (granularity == "full")
            options.append((cost + 0.05 * ((tp != current.tp) + (pp != current.pp)), tp, pp, cp, granularity))
    for _, tp, pp, cp, granularity in sorted(options):
        ep = math.gcd(gpus // pp, *(model.experts for model in held)) if any(model.experts for model in held) else 1
        changes: Changes = dict(zip(SIZES, (tp, pp, 1, cp, ep), strict=True)) | dict.fromkeys(ENDS)
        changes |= {"sequence_parallel": tp > 1 or current.sequence_parallel, "recompute_granularity": granularity}
        if granularity == "full":
            changes |= {"recompute_method": "uniform", "recompute_num_layers": 1}
        layout = current.model_copy(update=changes)
        if pool.name == "train" and config.batch.global_batch_size % (
            layout.dp(gpus) * (config.batch.micro_batch_size or 1)
        ):
            continue
        if not any(layout_problem(layout.for_another(model.experts > 0), model, gpus, per_node) for model in held):
            yield changes


def _savings(config: Config, pool: Pool) -> list[Changes]:
    """Ever stronger measures that keep the layout: paging where roles share a pool, then smaller microbatches."""
    paging = {
        key: 1 if key == "sleep_level" else True
        for key, role in _PAGED.items()
        if len(pool.roles) > 1 and role in pool.roles and getattr(config.paging, key) == 0
    }
    if pool.roles == ("rollout",):
        return [{}]
    key = "max_tokens_per_microbatch" if pool.name == "train" else "max_tokens_per_inference_batch"
    tokens = getattr(config.batch, key) if pool.name == "train" else config.inference_budget("teacher")
    tokens = tokens or config.batch.max_tokens_per_microbatch
    # Without `max_length` a lower budget would only lower the guess at the rows' length.
    halves = [tokens >> times for times in range(1, 6) if tokens >> times >= 4096] if config.data.max_length else []
    return [{}, paging, *(paging | {key: half} for half in halves)]


def _fits(config: Config, models: Models, pool: Pool, changes: Changes, size: int) -> bool:
    def changed(section: Any) -> Any:
        own = {key: value for key, value in changes.items() if section and key in type(section).model_fields}
        return section.model_copy(update=own) if own else section

    pool = changed(pool)
    sections = ("layout", "batch") if pool.name == "train" else ("teacher",)
    update = {name: changed(getattr(config, name)) for name in (*sections, "paging", "vllm")}
    pools = (pool, *(other for other in config.pools if not set(other.roles) & set(pool.roles)))
    config = config.model_copy(update=update | {"pools": pools})
    return all(needed(max(rank.phases.values())) <= size for rank in ranks(config, models, pool))


def _overrides(config: Config, pool: Pool, changes: Changes) -> Iterator[str]:
    """Each in the block that wins over the others."""
    layout: Layout | None = config.pool_layout(pool)
    sections = (pool, layout, config.batch, config.paging, config.vllm)
    for key, value in changes.items():
        if value == next(getattr(section, key) for section in sections if hasattr(section, key)):
            continue
        text = "null" if value is None else str(value).lower()
        if key in ("gpus", "nnodes"):
            yield from (f"{role}.{key}={text}" for role in pool.roles)
        else:
            yield f"{_role(pool, key)}.{key}={text}"
    if changes["gpus"] != pool.gpus and len(pool.roles) > 1:
        yield f"colocate_groups=[[{','.join(pool.roles)}]]"


def _role(pool: Pool, key: str) -> str:
    return _PAGED.get(key) or ("rollout" if "vllm" in key else "train" if pool.name == "train" else "teacher")
