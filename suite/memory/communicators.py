"""What a GPU holds outside torch's tensors: CUDA's context, and the buffers of each NCCL communicator."""

from collections.abc import Iterator, Mapping

from suite.config.config import Config
from suite.config.links import links as config_links
from suite.config.placement import Pool
from suite.config.sections import Layout
from suite.models.architecture import Architecture

Models = Mapping[str, Architecture]

# Allowances in bytes, not measurements. `hetsuite doctor` measures both on a cluster.
CONTEXT = 2 << 30  # with the loaded kernels and the libraries' workspaces
PER_COMMUNICATOR = 640 << 20


def allowance(config: Config, models: Models, pool: Pool) -> int:
    """The bytes to leave free of tensors on each of the pool's GPUs."""
    return CONTEXT + PER_COMMUNICATOR * len(communicators(config, models, pool))


def communicators(config: Config, models: Models, pool: Pool) -> list[str]:
    """The names of those that the pool's busiest rank uses. A group of one rank has no peer to keep buffers for.

    A model that `models` lacks counts as untied, and as dense unless the layout splits experts.
    """
    return [name for name, ranks in _groups(config, models, pool) if ranks > 1]


def _groups(config: Config, models: Models, pool: Pool) -> Iterator[tuple[str, int]]:
    layout = config.pool_layout(pool)
    engines = {name: own.replica_size for name, own in config.samplers_in(pool).items() if own.uses_vllm}
    if layout or engines:
        yield "world", config.replica_size_in(pool) if config.has_failover(pool) else pool.gpus
    if layout:
        yield from _megatron_groups(config, models, pool, layout)
    for name, size in engines.items():
        yield "vllm tp", size
        yield "vllm tp (torch)", size  # vLLM's own communicator does not serve every collective
        if name in models and models[name].experts:
            yield "vllm ep", size
    if config.runtime.transport == "gloo":
        return
    for name, ranks in links(config, pool):
        yield f"{name} link", ranks


def links(config: Config, pool: Pool) -> Iterator[tuple[str, int]]:
    """The links that the pool takes part in, each with its number of ranks."""
    for name, members in config_links(config).items():
        if (pool.name, 0) in members:
            yield name, len(members)


def _megatron_groups(config: Config, models: Models, pool: Pool, layout: Layout) -> Iterator[tuple[str, int]]:
    """Of the twenty that Megatron forms, those that the run uses. engine/warm_up.py knows them by these names."""
    held = {name for name in config.models if name != "judge" and config.role_of(name) in pool.roles}
    trained = set() if config.inference else held & {"policy", "critic"}
    streamed = trained | (held & set(config.algorithm.distilled)) if config.algorithm.needs_teacher_states else trained
    sparse = {name for name in held if (models[name].experts if name in models else layout.ep > 1)}
    heads = {"policy": config.algorithm.head, "critic": "score", "reward": "score"}
    yield "tp", layout.tp
    yield "cp", layout.cp
    yield "pp", layout.pp
    if layout.vpp > 1:  # the interleaved schedule's sends are not batched, so each neighbour has its own
        yield "pp previous", 2
        yield "pp next", 2
    if any(models[name].tied and heads.get(name, "lm") == "lm" for name in held & models.keys()):
        yield "embd", min(layout.pp, 2)
    if streamed - sparse:  # a model with experts streams its weights over the world
        yield "mp", layout.tp * layout.pp
    if sparse:
        yield "ep", layout.ep
    if trained:
        yield "dp_cp", layout.dp(pool.gpus) * layout.cp
    if trained & sparse:
        if not config.lora.enabled:
            yield "expt_dp", pool.gpus // (layout.pp * layout.ep)
        if config.model.moe_aux_loss_coeff:
            yield "tp_cp", layout.tp * layout.cp
