"""Which parallel layouts a model and a pool allow."""

import itertools
import math

from suite.common.errors import ConfigError
from suite.config.placement import Pool
from suite.config.sections import Layout
from suite.models.architecture import Architecture
from suite.models.traced import TracedArchitecture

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


def check_layout(layout: Layout, model: Architecture | None, gpus: int, gpus_per_node: int | None = None) -> None:
    """Refuse an impossible layout, and name the valid one nearest to it. Without a model, only the pool counts."""
    reason = model.verdict.no_recomputation if isinstance(model, TracedArchitecture) else None
    if reason and layout.recompute_granularity == "full":
        raise ConfigError(f"`recompute_granularity: full` is not possible for this model, since {reason}. Remove it.")
    per_node = gpus_per_node or gpus
    if problem := layout_problem(layout, model, gpus, per_node):
        nearest = _nearest(layout, model, gpus, per_node)
        changes = [
            f"{key}={getattr(nearest, key) or 'null'}"
            for key in (*SIZES, *ENDS)
            if getattr(nearest, key) != getattr(layout, key)
        ]
        raise ConfigError(f"{problem}. A valid layout on {gpus} GPUs: {' '.join(changes)}")


def layout_problem(layout: Layout, model: Architecture | None, gpus: int, per_node: int) -> str | None:
    problem = _pool_problem(layout, gpus, per_node)
    if problem or model is None:
        return problem
    return _block_problem(layout, model) or _size_problem(layout, model) or _pipeline_problem(layout, model)


def _pool_problem(layout: Layout, gpus: int, per_node: int) -> str | None:
    tensor, pipeline, virtual, context, expert = _quoted_sizes(layout)
    has_ends = any(getattr(layout, key) for key in ENDS)
    return _first_broken(
        (
            gpus % (layout.tp * layout.pp * layout.cp),
            f"`gpus: {gpus}` does not divide by {tensor} x {pipeline} x {context}",
        ),
        (per_node % layout.tp, f"{tensor} does not divide the {per_node} GPUs of a node"),
        (layout.vpp > 1 and layout.pp == 1, f"{virtual} needs a `pipeline_model_parallel_size` above 1"),
        (has_ends and layout.pp == 1, f"`{ENDS[0]}` and `{ENDS[1]}` need a pipeline"),
        (gpus % (layout.ep * layout.pp), f"`gpus: {gpus}` does not divide by {expert} x {pipeline}"),
    )


def _block_problem(layout: Layout, model: Architecture) -> str | None:
    """What a traced model's check and blocks rule out."""
    if not isinstance(model, TracedArchitecture):
        return None
    tensor, _, _, context, expert = _quoted_sizes(layout)
    verdict = model.verdict
    in_turn = None if verdict.packed else "it runs one sequence at a time"
    if not in_turn and (problem := model.splits.problem(layout.tp, layout.cp)):
        return problem
    for size, quoted, reason in (
        (layout.tp, tensor, in_turn or verdict.no_tensor_parallel),
        (layout.cp, context, in_turn or verdict.no_context_parallel),
        (layout.ep, expert, in_turn),
    ):
        if size > 1 and reason:
            return f"{quoted} is not possible for this model, since {reason}"
    return None


def _size_problem(layout: Layout, model: Architecture) -> str | None:
    tp = layout.tp
    tensor, _, _, context, expert = _quoted_sizes(layout)
    has_one_mlp_width = not model.experts and not isinstance(model, TracedArchitecture)
    return _first_broken(
        (model.heads % tp, f"{tensor} does not divide the model's {model.heads} attention heads"),
        (
            model.kv_heads % tp and (tp % model.kv_heads or model.kv_heads * model.head_dim % tp),
            f"{tensor} is neither a divisor nor a multiple of the model's {model.kv_heads} key-value heads",
        ),
        (has_one_mlp_width and model.ffn % tp, f"{tensor} does not divide the model's MLP width, {model.ffn}"),
        (
            model.heads % (tp * layout.cp),
            f"{tensor} x {context} does not divide the model's {model.heads} attention heads",
        ),
        (layout.ep > 1 and not model.experts, f"{expert} needs a mixture-of-experts model, and this one is dense"),
        (model.experts % layout.ep, f"{expert} does not divide the model's {model.experts} experts"),
    )


def _pipeline_problem(layout: Layout, model: Architecture) -> str | None:
    _, pipeline, virtual, _, _ = _quoted_sizes(layout)
    if layout.pp * layout.vpp > model.layers:
        return f"{pipeline} x {virtual} is more than the model's {model.layers} layers"
    stages = stage_layers(layout, model.layers)
    if min(stages) < 1 or sum(stages) != model.layers:
        return f"`{ENDS[0]}` and `{ENDS[1]}` do not split the model's {model.layers} layers over {pipeline}"
    return model.verdict.pipeline_problem(stages) if isinstance(model, TracedArchitecture) else None


def _quoted_sizes(layout: Layout) -> list[str]:
    return [f"`{key}: {getattr(layout, key)}`" for key in SIZES]


def _first_broken(*rules: tuple[int, str]) -> str | None:
    return next((problem for broken, problem in rules if broken), None)


def _nearest(layout: Layout, model: Architecture | None, gpus: int, per_node: int) -> Layout:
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
