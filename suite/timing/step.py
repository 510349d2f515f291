"""The seconds of each phase of a step in each pool, and of the whole step."""

import collections
import math
from collections.abc import Iterable

from suite.config.config import Config
from suite.config.placement import Pool
from suite.memory.communicators import Models
from suite.memory.rank import PassEstimate, RankEstimate, ranks
from suite.memory.workload import Workload
from suite.timing.decoding import Replica, Requests, sampling_seconds
from suite.timing.passes import Text, launch_seconds, microbatch_seconds, update_seconds
from suite.timing.rates import HOST_LINK, WEIGHTS_OVER_TCP, Rates

Phases = dict[str, float]  # seconds


def pool_phases(config: Config, models: Models, pool: Pool, node: int) -> Phases:
    """Those that are known. `node` is the most GPUs that one of the pool's nodes has."""
    rates, workers = Rates.of(pool.slurm, node), ranks(config, models, pool)
    work = Workload.of(config, models["policy"])
    phases = collections.defaultdict(float, _sampling(config, work, pool, workers[0], rates))
    for stages in zip(*(worker.passes for worker in workers), strict=True):
        phases[stages[0].phase] += _pass(config, work, pool, stages, rates)
        if stages[0].training:
            on_host = config.optimizer.optimizer_cpu_offload
            phases["update"] += max(update_seconds(stage.model, rates, pool.gpus, on_host) for stage in stages)
    phases["publish"] = _publishing(config, pool, workers, rates) / config.algorithm.steps_per_batch
    phases["page"] = 2 * max(worker.paged for worker in workers) / HOST_LINK
    return {name: seconds for name, seconds in phases.items() if seconds}


def step_seconds(busy: Iterable[float], batches_ahead: int) -> float:
    """From each pool's seconds. A batch goes through the pools in turn, and with a lag several are under way."""
    busy = list(busy)
    return max(*busy, sum(busy) / (1 + batches_ahead))


def _pass(config: Config, work: Workload, pool: Pool, stages: tuple[PassEstimate, ...], rates: Rates) -> float:
    """Every microbatch takes as long as on the slowest stage, and a pipeline must fill and drain."""
    first, algorithm = stages[0], config.algorithm
    layout = first.model.layout
    whole = _mean_text(config, work, sequences=work.sequences / layout.dp(pool.gpus))
    count = whole.tokens / first.tokens
    if first.training and (cap := config.batch.micro_batch_size):
        count = max(count, work.sequences / layout.dp(pool.gpus) / (cap * work.together))
    count = math.ceil(count / layout.pp) * layout.pp
    text = Text(whole.tokens / count, whole.scored / count, whole.seen)
    slowest = max(
        max(
            microbatch_seconds(stage.model, rates, text, stage.reading, stage.training),
            launch_seconds(stage.model, stage.training),
        )
        for stage in stages
    )
    seconds = (count + (layout.pp - 1) / layout.vpp) * slowest
    return seconds if first.training else seconds / algorithm.rounds_per_batch


def _mean_text(config: Config, work: Workload, sequences: float) -> Text:
    """Lengths are spread evenly up to their limits. So their mean is a half, and a token's mean position a third."""
    algorithm = config.algorithm
    if not (algorithm.samples or algorithm.teacher_samples):
        tokens = sequences * work.prompt / 2
        return Text(tokens, tokens, seen=work.prompt / 3)
    prompts = sequences / algorithm.samples_per_row * work.prompt / 2
    scored = sequences * work.completion / 2
    seen = prompts * work.prompt / 3 + scored * (work.prompt / 2 + work.completion / 3)
    return Text(prompts + scored, scored, seen / (prompts + scored))


def _sampling(config: Config, work: Workload, pool: Pool, worker: RankEstimate, rates: Rates) -> Phases:
    phases = {}
    for name, phase in (("sampler", "generate"), ("teacher sampler", "teacher generate")):
        if sampler := worker.samplers.get(name):
            replica = Replica(worker.sampler_models[name], sampler.cache, graphs=False)
            if name == "sampler" and config.uses_vllm and (vllm := config.vllm):
                replica = replica._replace(graphs=not vllm.vllm_enforce_eager, most_rows=vllm.vllm_max_num_seqs)
            requests = Requests(sampler.wanted, work.prompt, work.completion, config.algorithm.samples_per_row)
            phases[phase] = sampling_seconds(replica, rates, requests) / config.algorithm.steps_per_batch
    return phases


def _publishing(config: Config, pool: Pool, workers: list[RankEstimate], rates: Rates) -> float:
    """Between pools, the trainer waits for a copy to its host, and the samplers for the transfer from there."""
    if not config.algorithm.samples or not {"train", "rollout"} & set(pool.roles):
        return 0
    size = workers[0].trained_bytes
    if "train" not in pool.roles:
        return size / WEIGHTS_OVER_TCP
    layout = config.layout
    # Ranks join their pieces by a sum. With experts or stages, that spans the pool.
    group = pool.gpus if layout.ep > 1 else layout.tp * layout.pp
    gathering = rates.exchange(size, group, pool.gpus if layout.ep * layout.pp > 1 else layout.tp)
    return 2 * gathering if "rollout" in pool.roles else gathering + size / HOST_LINK
