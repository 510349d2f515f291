"""What a sampler holds on its device beside its weights."""

from typing import NamedTuple

from suite.config.config import Config
from suite.config.sampler_sizes import DRAW_ROWS, PAGE, PREFILL_TOKENS
from suite.memory.footprint import Footprint
from suite.memory.gpus import USABLE
from suite.memory.workload import Workload

_CPU_CACHE, _VLLM_CPU_CACHE = 4 << 30, 1 << 30
_VLLM_SEQUENCES = 1024


class Sampling(NamedTuple):
    cache: float
    working: float
    sequences: int  # of the greatest length, that the cache holds at once
    wanted: int  # the sequences that a batch gives each replica
    overfill: float = 0  # what vLLM needs to start, over what its share of the GPU gives it


def built_in(config: Config, work: Workload, model: Footprint, replicas: int, free: float) -> Sampling:
    """The cache takes what this replica's requests claim, up to half of what is `free` on a GPU."""
    assert config.sampling
    shape = model.model
    group = config.algorithm.samples_per_row
    samples = _samples(config, work, replicas)
    prompts = -(-samples // group)
    prompt, completion = (-(-tokens // PAGE) * PAGE for tokens in (work.prompt, work.completion))
    wanted = prompts * prompt + samples * completion
    limit = config.sampling.max_cache_tokens or (free / 2 if model.gpu else _CPU_CACHE) / model.cached_token
    tokens = max(prompt + completion, min(wanted, limit))
    running = samples * tokens / wanted
    prefill = model.inference(int(max(work.prompt, min(PREFILL_TOKENS, running / group * work.prompt))), "hidden")
    # Each head of each sequence has scores, a mask, weights and a result for every page that it reads.
    reads = running * shape.heads * (prompt + completion) / PAGE
    masks = reads * (4 * PAGE + 24)
    attention = reads * (8 * PAGE + (4 + model.width) * shape.head_dim)
    if not model.gpu and model.width == 2:
        attention += tokens * model.cached_token / shape.layers  # one layer's keys, in float32
    working = max(prefill, masks + max(attention, _draw(model, running, DRAW_ROWS)))
    groups, rest = divmod(tokens, prompt + group * completion)  # a group shares its prompt's pages
    sequences = groups * group + max(0, rest - prompt) // completion
    return Sampling(tokens * model.cached_token, working, int(sequences), samples)


def vllm(
    config: Config, work: Workload, model: Footprint, size: float, overhead: float, resident: float, others: float
) -> Sampling:
    """It takes its share of a GPU of `size`, and fills what the weights leave with cache.

    The pool's other parts take `others`, of which `resident` stay on the GPU while it samples.
    """
    assert config.sampling
    assert config.vllm
    settings, pool = config.vllm, config.pool("rollout")
    weights = model.width * model.parameters
    longest = settings.vllm_max_model_len or model.model.max_positions
    rows = settings.vllm_max_num_seqs or _VLLM_SEQUENCES
    working = max(model.inference(PREFILL_TOKENS, "hidden"), _draw(model, rows, rows))
    least = max(longest, config.sampling.max_cache_tokens or 0) * model.cached_token
    wanted = _samples(config, work, max(1, pool.gpus // config.replica_size))

    def holding(cache: float, working: float, overfill: float = 0) -> Sampling:
        sequences = cache // (model.cached_token * min(work.longest, longest))
        return Sampling(cache, working, int(sequences), wanted, overfill)

    if not model.gpu:
        return holding(max(least, _VLLM_CPU_CACHE), 0)
    if config.sampling.max_cache_tokens:
        return holding(least, working)
    free = size - overhead
    if settings.vllm_gpu_memory_utilization:
        taken = min(settings.vllm_gpu_memory_utilization * size, USABLE * free)
    elif len(pool.roles) == 1:
        taken = 0.9 * free
    elif config.paging.sleep_level == 0:
        taken = 0.5 * (free - others)
    else:
        taken = 0.85 * (free - resident)
    return holding(max(least, taken - weights - working), working, (weights + working + least) / max(taken, 1))


def _samples(config: Config, work: Workload, replicas: int) -> int:
    return -(-work.sequences * config.algorithm.steps_per_round // replicas)


def _draw(model: Footprint, rows: float, at_once: int) -> float:
    """Logits in float32; for some rows, also log-probabilities, probabilities and their running sum in float64."""
    return (4 * rows + max(model.width * rows, 16 * min(rows, at_once))) * model.model.vocab
