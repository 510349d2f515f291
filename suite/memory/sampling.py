"""What a sampler holds on its device beside its weights."""

from typing import NamedTuple

from suite.config.config import Config
from suite.config.sampler_sizes import DRAW_ROWS, PAGE, PREFILL_TOKENS, growth
from suite.memory.footprint import Footprint
from suite.memory.gpus import USABLE
from suite.memory.workload import Workload
from suite.models.cache_shape import CachedLayer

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
    shape, width = model.model.cache_shape, model.width
    group = config.algorithm.samples_per_row
    samples = _samples(config, work, replicas)
    if not shape.paged:
        working = model.inference(work.longest, "hidden") + _draw(model, 1, 1)
        return Sampling(_sequence_bytes(model, work.longest), working, 1, samples)
    token_bytes = max(1, shape.token_bytes(width))
    prompts = -(-samples // group)
    prompt, completion, state = (
        -(-each // PAGE) * PAGE for each in (work.prompt, work.completion, shape.row_tokens(width))
    )
    claim = completion + state  # at its longest. Its recurrent states count as so many tokens.
    wanted = prompts * prompt + samples * claim
    limit = config.sampling.max_cache_tokens or (free / 2 if model.gpu else _CPU_CACHE) / token_bytes
    tokens = max(prompt + claim, min(wanted, limit))
    running = min(samples, tokens / (prompt / group + growth(completion) + state))  # while all are short
    prefill = model.inference(int(max(work.prompt, min(PREFILL_TOKENS, running / group * work.prompt))), "hidden")
    reads = (running * prompt + min(running * completion, tokens)) / PAGE
    masks = reads * sum(heads * (4 * PAGE + 24) for heads, _ in {(each.heads, each.window) for each in shape.layers})
    attention = max((_decoding(model, layer, reads, tokens) for layer in shape.layers), default=0)
    working = max(prefill, masks + max(attention, _draw(model, running, DRAW_ROWS)))
    groups, rest = divmod(tokens, prompt + group * claim)  # a group shares its prompt's pages
    sequences = groups * group + max(0, rest - prompt) // claim
    cache = (tokens - running * state) * token_bytes + running * shape.row_bytes(width)
    return Sampling(cache, working, int(sequences), samples)


def _decoding(model: Footprint, layer: CachedLayer, reads: float, tokens: float) -> float:
    """Each head has scores, weights and a result for every page that its sequence reads."""
    held = reads * layer.heads * (8 * PAGE + (4 + model.width) * layer.value_dim)
    if not model.gpu and model.width == 2:
        held += 4 * tokens * layer.kv_heads * layer.key_dim  # the keys, in float32
    return held


def _sequence_bytes(model: Footprint, tokens: int, windowed: bool = False) -> float:
    """The cache of one sequence on one rank. If `windowed`, a layer drops the keys that it no longer sees."""
    shape, tp = model.model.cache_shape, model.layout.tp
    layers = shape.layers or [attention for layer in model.model.layer_work for attention in layer.attention]
    values = 0.0
    for layer in layers:
        kept = min(tokens, layer.window) if windowed and layer.window else tokens
        values += kept * max(1, layer.kv_heads / tp) * sum(layer.stored_dims)
    return model.width * values + shape.row_bytes(model.width) / tp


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
    least = _sequence_bytes(model, max(longest, config.sampling.max_cache_tokens or 0))
    wanted = _samples(config, work, max(1, pool.gpus // config.replica_size))

    def holding(cache: float, working: float, overfill: float = 0) -> Sampling:
        sequences = cache // max(1, _sequence_bytes(model, min(work.longest, longest), windowed=True))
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
