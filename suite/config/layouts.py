"""Which parallel layouts a model and a pool allow."""

import itertools
import math

from suite.common.errors import ConfigError
from suite.config.placement import Pool
from suite.config.sections import Layout
from suite.models.architecture import Architecture

SIZES = (
    "tensor_model_parallel_size",
    "pipeline_model_parallel_size",
    "virtual_pipeline_model_parallel_size",
    "context_parallel_size",
    "expert_model_parallel_size",
)
ENDS = ("decoder_first_pipeline_num_layers", "decoder_last_pipeline_num_layers")


def stage_layers(layout: Layout, layers: int) -> list[int]:
    """The number of layers in each model chunk, in running order: chunk i is on pipeline rank i % pp.

    Left-over layers go to the inner chunks first, since the outer ones also hold the embedding and the head.
    """
    fixed = {0: layout.decoder_first_pipeline_num_layers, layout.pp - 1: layout.decoder_last_pipeline_num_layers}
    chunks = layout.pp * layout.vpp
    counts = [0] * chunks

    def deal(total: int, among: list[int]) -> None:
        among = sorted(among, key=lambda chunk: (chunk == chunks - 1, chunk == 0))
        for place, chunk in enumerate(among):
            counts[chunk] = total // len(among) + (place < total % len(among))

    for rank, total in fixed.items():
        if total:
            deal(total, list(range(rank, chunks, layout.pp)))
    deal(layers - sum(counts), [chunk for chunk in range(chunks) if not fixed.get(chunk % layout.pp)])
    return counts


def check_layout(layout: Layout, model: Architecture, gpus: int, gpus_per_node: int | None = None) -> None:
    """Refuse an impossible layout, and name the valid one nearest to it."""
    per_node = gpus_per_node or gpus
    if problem := layout_problem(layout, model, gpus, per_node):
        nearest = _nearest(layout, model, gpus, per_node)
        changes = [
            f"{key}={getattr(nearest, key) or 'null'}"
            for key in (*SIZES, *ENDS)
            if getattr(nearest, key) != getattr(layout, key)
        ]
        raise ConfigError(f"{problem}. A valid layout on {gpus} GPUs: {' '.join(changes)}")


def layout_problem(layout: Layout, model: Architecture, gpus: int, per_node: int) -> str | None:
    tp, pp, vpp, cp, ep = (getattr(layout, key) for key in SIZES)
    tensor, pipeline, virtual, context, expert = (f"`{key}: {getattr(layout, key)}`" for key in SIZES)
    stages = stage_layers(layout, model.layers) if pp * vpp <= model.layers else [0]
    rules = [
        (gpus % (tp * pp * cp), f"`gpus: {gpus}` does not divide by {tensor} x {pipeline} x {context}"),
        (per_node % tp, f"{tensor} does not divide the {per_node} GPUs of a node"),
        (model.heads % tp, f"{tensor} does not divide the model's {model.heads} attention heads"),
        (
            model.kv_heads % tp and (tp % model.kv_heads or model.kv_heads * model.head_dim % tp),
            f"{tensor} is neither a divisor nor a multiple of the model's {model.kv_heads} key-value heads",
        ),
        (not model.experts and model.ffn % tp, f"{tensor} does not divide the model's MLP width, {model.ffn}"),
        (model.heads % (tp * cp), f"{tensor} x {context} does not divide the model's {model.heads} attention heads"),
        (vpp > 1 and pp == 1, f"{virtual} needs a `pipeline_model_parallel_size` above 1"),
        (pp == 1 and any(getattr(layout, key) for key in ENDS), f"`{ENDS[0]}` and `{ENDS[1]}` need a pipeline"),
        (pp * vpp > model.layers, f"{pipeline} x {virtual} is more than the model's {model.layers} layers"),
        (
            min(stages) < 1 or sum(stages) != model.layers,
            f"`{ENDS[0]}` and `{ENDS[1]}` do not split the model's {model.layers} layers over {pipeline}",
        ),
        (ep > 1 and not model.experts, f"{expert} needs a mixture-of-experts model, and this one is dense"),
        (model.experts % ep, f"{expert} does not divide the model's {model.experts} experts"),
        (gpus % (ep * pp), f"`gpus: {gpus}` does not divide by {expert} x {pipeline}"),
    ]
    return next((problem for broken, problem in rules if broken), None)


def _nearest(layout: Layout, model: Architecture, gpus: int, per_node: int) -> Layout:
    """The valid layout that changes the sizes least, and splits the model about as many ways."""
    divisors = [size for size in range(1, gpus + 1) if gpus % size == 0]
    choices = [divisors, divisors, sorted({layout.vpp, 1}), divisors if layout.cp > 1 else [1]]
    choices.append(divisors if layout.ep > 1 else [1])
    wanted = [getattr(layout, key) for key in SIZES]

    def distance(sizes: tuple[int, ...]) -> float:
        moved = sum(abs(math.log(size / want)) for size, want in zip(sizes, wanted, strict=True))
        return moved + 1.5 * abs(math.log(sizes[0] * sizes[1] / (layout.tp * layout.pp)))

    candidates = (
        layout.model_copy(update=dict(zip(SIZES, sizes, strict=True)) | ends)
        for sizes in sorted(itertools.product(*choices), key=distance)
        for ends in ({}, dict.fromkeys(ENDS))
    )
    return next(candidate for candidate in candidates if not layout_problem(candidate, model, gpus, per_node))


def nodes_for(pool: Pool, together: int) -> list[int]:
    """The numbers of nodes that a pool can be spread over evenly, fewest first.

    `together` ranks, a tensor-parallel group, stay on one node.
    """
    return [
        count
        for count in ([pool.nnodes] if pool.nnodes else range(1, pool.gpus + 1))
        if pool.gpus % (count * together) == 0 and pool.gpus // count <= (pool.slurm.gpus_per_node or pool.gpus)
    ]
