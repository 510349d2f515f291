"""What a config would do, worked out without torch and without starting anything."""

import math
import shlex
import sys
from collections.abc import Iterator
from typing import Any

from launchers.job import Component, batch_script, components
from suite.config.config import Config
from suite.config.parallel import stage_layers
from suite.config.sections import Layout
from suite.config.slurm import SlurmSettings
from suite.data.check import count_rows
from suite.errors import ConfigError
from suite.models.adapters import choose_adapters
from suite.models.architecture import Architecture


def make_plan(config: Config, models: dict[str, Architecture]) -> dict[str, Any]:
    model = models["policy"]
    for_slurm = any(pool.slurm != SlurmSettings() for pool in config.pools)
    job, layout, notices = components(config, ask_cluster=for_slurm), config.layout, list(config.notices)
    command = shlex.join([sys.executable, "-u", "-m", "submitit.core._submit", str(config.run.output_dir / "slurm")])
    try:
        script = batch_script(config, job, command)
    except ConfigError as error:
        script = None
        notices.append(f"`run` works, but `submit` would refuse: {error}")
    return {
        "recipe": config.algorithm.recipe,
        "model": {"name": config.model.model, "family": model.family, "parameters": model.parameters},
        "pools": [_pool(config, models, component) for component in job],
        "layers_per_stage": stage_layers(layout, model.layers),
        "batch": _batch(config),
        "output_dir": str(config.run.output_dir),
        "notices": notices,
        "batch_script": script,
    }


def _pool(config: Config, models: dict[str, Architecture], component: Component) -> dict[str, Any]:
    pool, layout = component.pool, config.pool_layout(component.pool)
    sizes = {name: size for role in pool.roles for name, size in _resident_bytes(config, models, role).items()}
    return {
        "roles": list(pool.roles),
        "gpus": pool.gpus,
        "layout": layout and _sizes(layout, pool.gpus),
        "nnodes": component.nodes,
        "partition": pool.slurm.partition,
        "gpu_type": pool.slurm.gpu_type,
        "cpus_per_gpu": component.cpus_per_gpu,
        "mem": component.mem,
        "gib_per_gpu": {name: round(size / 2**30, 2) for name, size in sizes.items()},
    }


def _sizes(layout: Layout, gpus: int) -> dict[str, int]:
    return {name: getattr(layout, name) for name in ("tp", "pp", "vpp", "cp", "ep")} | {"dp": layout.dp(gpus)}


def _resident_bytes(config: Config, models: dict[str, Architecture], role: str) -> dict[str, float]:
    """The mean over a pool's GPUs, without activations."""
    dtype = config.model.torch_dtype or ("float32" if config.runtime.device == "cpu" else "bfloat16")
    width, layout, sizes = 4 if dtype == "float32" else 2, config.layout_of(role), dict[str, float]()
    if role == "rollout":
        return {"sampler": width * models["policy"].parameters}
    for name, model in models.items():
        if (name in config.algorithm.teachers) != (role == "teacher"):
            continue
        in_experts = 3 * model.layers * model.experts * model.ffn * model.hidden
        held = ((model.parameters - in_experts) / layout.tp + in_experts / layout.ep) / layout.pp
        sizes[name] = width * held
        if name in ("policy", "critic"):
            adapters = choose_adapters(config.lora, model)
            trained = sum(map(math.prod, adapters.shapes().values())) if adapters else model.parameters
            sizes[f"{name} gradients"] = 4 * (trained / layout.pp if adapters else held)
            sizes[f"{name} optimizer"] = (8 if width == 4 else 12) * trained / config.pool("train").gpus
    return sizes


def _batch(config: Config) -> dict[str, Any]:
    batch: dict[str, Any] = {"rows_per_step": config.rows_per_step, "steps": config.run.train_iters}
    if counts := count_rows(config.data):
        order = config.order(max(counts[0], 1))
        limit = config.run.eval_iters * config.rows_per_step
        batch |= {
            "rows": counts[0],
            "validation_rows": counts[1] if limit < 0 else min(counts[1], limit),
            "steps": order.steps,
            "total_rows": order.total_rows,
            "epochs": round(order.total_rows / order.rows, 2),
        }
    if config.algorithm.rewarded:
        batch |= {"prompts_per_step": config.rows_per_step, "completions_per_step": config.batch.global_batch_size}
        if "total_rows" in batch:
            batch["total_completions"] = batch["total_rows"] * config.algorithm.samples_per_row
    return batch


def describe(plan: dict[str, Any]) -> str:
    model = plan["model"]
    lines = [f"{plan['recipe']} on {model['name']} ({model['family']}, {model['parameters'] / 1e6:,.0f}M parameters)"]
    for pool in plan["pools"]:
        lines += ["", f"Pool: {' + '.join(pool['roles'])}", *_indented(_describe_pool(pool))]
        if "train" in pool["roles"] and plan["layers_per_stage"][1:]:
            lines.append(f"  layers per stage: {plan['layers_per_stage']}")
    lines += ["", "Batches", *_indented(_describe_batch(plan["batch"])), "", f"Run folder: {plan['output_dir']}"]
    lines += [f"Note: {notice}" for notice in plan["notices"]]
    return "\n".join([*lines, "", "Batch script of `hetsuite submit`", plan["batch_script"] or "none"])


def _indented(lines: Iterator[str]) -> list[str]:
    return [f"  {line}" for line in lines]


def _describe_pool(pool: dict[str, Any]) -> Iterator[str]:
    yield ", ".join(f"{key} {pool[key]}" for key in ("gpus", "nnodes", "partition", "gpu_type") if pool[key])
    if layout := pool["layout"]:
        sizes = " x ".join(f"{name.upper()} {layout[name]}" for name in ("tp", "pp", "cp", "dp"))
        yield sizes + f", experts over {layout['ep']} GPUs" * (layout["ep"] > 1)
    memory = ", ".join(f"{name} {size:g}" for name, size in pool["gib_per_gpu"].items())
    yield f"GiB per GPU, before paging and activations: {memory}"


def _describe_batch(batch: dict[str, Any]) -> Iterator[str]:
    rows, completions = batch["rows_per_step"], batch.get("completions_per_step")
    if completions:
        yield f"each step: {rows} prompts x {completions // rows} generations = {completions} completions"
    else:
        yield f"each step: {rows} rows"
    if "rows" not in batch:
        yield f"at most {batch['steps']} steps" if batch["steps"] else "`hetsuite data` counts the rows"
        return
    yield f"data: {batch['rows']} training rows and {batch['validation_rows']} validation rows, before any is dropped"
    total = f"{batch['total_rows']} " + (
        f"prompts, {batch['total_completions']} completions" if completions else "rows"
    )
    yield f"in all: {batch['steps']} steps, {total}, {batch['epochs']:g} epochs"
