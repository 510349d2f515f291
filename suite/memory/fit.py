"""Whether a pool's GPUs can hold its work, and the cheapest change that makes them."""

import itertools
import math
import shlex
from collections.abc import Callable, Iterator

from suite.config.changes import PAGED, Changes, layout_role, overrides, paged_as, sampling_role, with_changes
from suite.config.config import Config
from suite.config.layouts import ENDS, SIZES, layout_problem
from suite.config.placement import Pool
from suite.memory.communicators import Models
from suite.memory.gpus import GIB, MARGIN, sizes_of
from suite.memory.rank import RankEstimate, on_gpus, ranks
from suite.memory.workload import Workload
from suite.models.traced import TracedArchitecture

Timer = Callable[[Config, Pool], float]  # the seconds that a pool works in a step

_GPUS_PER_NODE = 8
_FEW_SEQUENCES = 32  # with fewer, a decoding step mostly reads weights
_LAYOUTS_TIMED = 8  # of those that fit, the least split ones
_RECOMPUTED: Changes = {"recompute_granularity": "full", "recompute_method": "uniform", "recompute_num_layers": 1}


def advice(
    config: Config, models: Models, pool: Pool, gpus_per_node: int, timer: Timer
) -> tuple[str, list[str]] | None:
    """A warning and the overrides that answer it, unless the pool fits or the size of its GPUs is unknown."""
    sizes = sizes_of(pool.slurm) if on_gpus(config, pool) else ()
    if not sizes or fits(config, models, pool, {}, sizes[0]):
        return None
    problem = _problem(config, models, pool)
    if len(sizes) > 1:
        larger = f"set `slurm.gpu_memory_gb: {sizes[-1] // 10**9}`"
        if fits(config, models, pool, {}, sizes[-1]):
            return f"{problem}. Its larger kind fits: if that is yours, {larger}.", []
        problem += f". If yours is the larger kind, {larger}"
    changes = _cheapest(config, models, pool, gpus_per_node, sizes[0], timer)
    if changes is None:
        fix = "Lower `max_length` or `max_completion_length`, or choose larger GPUs"
        return f"{problem}. No layout on up to 16 times the GPUs fits. {fix}.", []
    found = list(overrides(config, pool, changes))
    if changes["gpus"] > pool.gpus and (slow := _with_host_optimizer(config, models, pool, sizes[0])):
        problem += (
            f". With 12 bytes per parameter in host memory, `{shlex.join(overrides(config, pool, slow))}` would do"
        )
    return f"{problem}. This fits: {shlex.join(found)}", found


def node_size(pool: Pool, gpus_per_node: int) -> int:
    """The most GPUs that the pool could have on a node, given how many it has there now."""
    if pool.gpus > gpus_per_node:
        return gpus_per_node
    return pool.slurm.gpus_per_node or max(gpus_per_node, _GPUS_PER_NODE)


def cache_warning(worker: RankEstimate, name: str) -> str | None:
    """For a sampler whose KV cache keeps most of its sequences waiting."""
    sampler, config = worker.samplers[name], worker.sampler_configs[name]
    if not worker.gpu or sampler.sequences >= min(sampler.wanted, _FEW_SEQUENCES):
        return None
    assert config.sampling
    if config.sampling.max_cache_tokens:
        fix = "Raise `max_cache_tokens`"
    elif not config.uses_vllm:
        fix = "Set `max_cache_tokens` above the default of half the free memory"
    elif name.startswith("teacher"):
        fix = "Raise `seq_kd_tensor_parallel_size`"
    elif name == "sampler" and len(config.pool("rollout").roles) > 1 and config.paging.sleep_level == 0:
        fix = "Set `sleep_level: 1`"
    else:
        fix = "Raise `vllm_tensor_parallel_size` or `vllm_gpu_memory_utilization`"
    holds = f"holds {sampler.sequences} of the {sampler.wanted} longest sequences that each replica gets"
    return f"The {name}'s KV cache {holds}, so sampling may be slow. {fix}, or lower `max_completion_length`."


def _problem(config: Config, models: Models, pool: Pool) -> str:
    worker = max(ranks(config, models, pool), key=lambda worker: max(worker.excess.values()))
    phase, excess = max(worker.excess.items(), key=lambda item: item[1])
    has = f"{pool.slurm.gpu_type or 'its GPU'} has {worker.size / GIB:.1f} GiB"
    if excess <= 1:
        problem = f"vLLM needs {worker.overfill:.0%} of its share of the GPU for its weights and one longest sequence"
        return f"{problem}, where {has}"
    needed = worker.needed(worker.phases[phase])
    problem = f"The {pool.name} pool needs {needed / GIB:.1f} GiB per GPU in its {phase} phase"
    if needed > worker.size:
        return f"{problem}, but {has}"
    return f"{problem}, and {has}: that leaves less than the margin of {MARGIN:.0%}"


def _cheapest(config: Config, models: Models, pool: Pool, per_node: int, size: int, timer: Timer) -> Changes | None:
    """On the fewest GPUs, the layout that is estimated to take the least time."""
    most = node_size(pool, per_node)
    for gpus in (pool.gpus << doubling for doubling in range(5)):
        node = per_node if gpus % min(most, gpus) else min(most, gpus)
        fitting: list[Changes] = []
        for sampler in _samplers(config, models, pool, node, size):
            fixed = {"gpus": gpus, "nnodes": pool.nnodes and gpus // node} | sampler
            layouts = (fixed | layout for layout in _layouts(config, models, pool, gpus, node))
            found = (_with_least_savings(config, models, pool, changes, size) for changes in layouts)
            fitting += itertools.islice(filter(None, found), _LAYOUTS_TIMED)
        if fitting:
            return min(fitting, key=lambda changes: timer(*with_changes(config, pool, changes)))
    return None


def _with_least_savings(config: Config, models: Models, pool: Pool, changes: Changes, size: int) -> Changes | None:
    savings = _savings(config, pool)
    if not fits(config, models, pool, changes | savings[-1], size):
        return None
    return next(changes | each for each in savings if fits(config, models, pool, changes | each, size))


def _with_host_optimizer(config: Config, models: Models, pool: Pool, size: int) -> Changes | None:
    """What makes the present layout fit with `optimizer_cpu_offload`."""
    if pool.name != "train" or config.inference or config.optimizer.optimizer_cpu_offload:
        return None
    on_host = {"gpus": pool.gpus, "optimizer_cpu_offload": True}
    options = [on_host, on_host | _RECOMPUTED] if _can_recompute(models) else [on_host]
    found = (_with_least_savings(config, models, pool, changes, size) for changes in options)
    return next(filter(None, found), None)


def _can_recompute(models: Models) -> bool:
    policy = models["policy"]
    return not (isinstance(policy, TracedArchitecture) and policy.verdict.no_recomputation)


def _samplers(config: Config, models: Models, pool: Pool, per_node: int, size: int) -> list[Changes]:
    """The least and the most split one that fit a GPU alone. Only vLLM can split the weights."""
    if not (role := sampling_role(pool)):
        return [{}]
    name = "policy" if role == "rollout" else role
    alone, policy, own = pool.model_copy(update={"roles": (role,)}), models[name], config.samplers_in(pool)[name]
    splits: list[Changes] = [{}]
    for tp in (2, 4, 8):
        divides = math.gcd(per_node, policy.heads, policy.ffn) % tp == 0
        if tp > own.replica_size and divides and 0 in (policy.kv_heads % tp, tp % policy.kv_heads):
            splits.append({"use_vllm": True, "vllm_tensor_parallel_size": tp})
    others: list[Changes] = [{}]
    if own.vllm and own.vllm.vllm_gpu_memory_utilization:
        others += [{"vllm_gpu_memory_utilization": share} for share in (0.5, 0.6, 0.7, 0.8)]
    if config.data.max_length and role == "rollout":
        longest = min(Workload.of(config, policy).longest, policy.max_positions)
        others = [other | length for other in others for length in ({}, {"vllm_max_model_len": longest})]
    found = []
    for split in splits:
        found += [split | other for other in others if fits(config, models, alone, split | other, size)][:1]
    return found[:1] + found[1:][-1:]


def _layouts(config: Config, models: Models, pool: Pool, gpus: int, per_node: int) -> Iterator[Changes]:
    """Valid ones, the least split first."""
    if (current := config.pool_layout(pool)) is None:
        yield {}
        return
    held = [model for name, model in models.items() if name != "judge" and config.role_of(name) in pool.roles]
    can_spread = pool.name != "train" or models["policy"].experts  # a dense policy allows no expert parallelism
    divisors = [size for size in range(1, gpus + 1) if gpus % size == 0]
    recompute = {current.recompute_granularity}
    if pool.name == "train" and _can_recompute(models):
        recompute.add("full")
    experts, options = (can_spread and math.gcd(*(model.experts for model in held))) or 1, []
    for tp, pp, cp, granularity in itertools.product(divisors, divisors, (1, 2, 4, 8), recompute):
        if gpus % (tp * pp * cp) or per_node % tp:
            continue
        cost = 0.1 * math.log2(tp) + 0.12 * math.log2(pp) + 0.15 * math.log2(cp) + 0.3 * (granularity == "full")
        cost += 0.05 * ((tp != current.tp) + (pp != current.pp))
        for ep in {math.gcd(experts, gpus // pp), math.gcd(experts, gpus // pp, per_node)}:
            options.append((cost + 0.2 * (ep > per_node), tp, pp, cp, ep, granularity))
    for _, tp, pp, cp, ep, granularity in sorted(options):
        changes: Changes = dict(zip(SIZES, (tp, pp, 1, cp, ep), strict=True)) | dict.fromkeys(ENDS)
        changes |= {"sequence_parallel": tp > 1 or current.sequence_parallel, "recompute_granularity": granularity}
        if granularity == "full":
            changes |= _RECOMPUTED
        layout = current.model_copy(update=changes)
        multiple = layout.dp(gpus) * (config.batch.micro_batch_size or 1)
        if pool.name == "train" and config.batch.global_batch_size % multiple:
            continue
        if not any(layout_problem(layout.for_another(model.experts > 0), model, gpus, per_node) for model in held):
            yield changes


def _savings(config: Config, pool: Pool) -> list[Changes]:
    """Ever stronger measures that keep the layout: paging where roles share a pool, then smaller microbatches."""
    paging = {
        key: 1 if key == "sleep_level" else True
        for key, role in PAGED.items()
        if len(pool.roles) > 1 and role in map(paged_as, pool.roles) and getattr(config.paging, key) == 0
    }
    if not config.pool_layout(pool):
        return [{}, paging]
    key = "max_tokens_per_microbatch" if pool.name == "train" else "max_tokens_per_inference_batch"
    tokens = getattr(config.batch, key) if pool.name == "train" else config.inference_budget(layout_role(pool))
    tokens = tokens or config.batch.max_tokens_per_microbatch
    # Without `max_length` a lower budget would only lower the guess at the rows' length.
    halves = [tokens >> times for times in range(1, 6) if tokens >> times >= 4096] if config.data.max_length else []
    return [{}, paging, *(paging | {key: half} for half in halves)]


def fits(config: Config, models: Models, pool: Pool, changes: Changes, size: int) -> bool:
    config, pool = with_changes(config, pool, changes)
    layout = config.pool_layout(pool)
    workers = (RankEstimate(config, models, pool, stage, size) for stage in range(layout.pp if layout else 1))
    return all(rank.fits for rank in workers)
