"""What a config would do, worked out without torch and without starting anything."""

import math
import shlex
import sys
from typing import Any

from launchers.job import Component, batch_script, components
from suite.config.config import Config
from suite.config.parallel import stage_layers
from suite.config.slurm import SlurmSettings
from suite.data.check import count_rows
from suite.errors import ConfigError
from suite.models.adapters import choose_adapters
from suite.models.architecture import Architecture


def make_plan(config: Config, model: Architecture) -> dict[str, Any]:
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
        "pools": [_pool(config, model, component) for component in job],
        "layout": {
            **{name: getattr(layout, name) for name in ("tp", "pp", "vpp", "cp", "ep")},
            "dp": config.dp,
            "layers_per_stage": stage_layers(layout, model.layers),
        },
        "batch": _batch(config),
        "output_dir": str(config.run.output_dir),
        "notices": notices,
        "batch_script": script,
    }


def _pool(config: Config, model: Architecture, component: Component) -> dict[str, Any]:
    pool = component.pool
    sizes = {name: size for role in pool.roles for name, size in _resident_bytes(config, model, role).items()}
    return {
        "roles": list(pool.roles),
        "gpus": pool.gpus,
        "nnodes": component.nodes,
        "partition": pool.slurm.partition,
        "gpu_type": pool.slurm.gpu_type,
        "cpus_per_gpu": component.cpus_per_gpu,
        "mem": component.mem,
        "gib_per_gpu": {name: round(size / 2**30, 2) for name, size in sizes.items()},
    }


def _resident_bytes(config: Config, model: Architecture, role: str) -> dict[str, float]:
    """The mean over a pool's GPUs, without activations."""
    dtype = config.model.torch_dtype or ("float32" if config.runtime.device == "cpu" else "bfloat16")
    width, layout = 4 if dtype == "float32" else 2, config.layout
    if role == "rollout":
        return {"sampler weights": width * model.parameters}
    in_experts = 3 * model.layers * model.experts * model.ffn * model.hidden
    held = ((model.parameters - in_experts) / layout.tp + in_experts / layout.ep) / layout.pp
    trained, trained_here = float(model.parameters), held
    if adapters := choose_adapters(config.lora, model):
        trained = sum(map(math.prod, adapters.shapes().values()))
        trained_here = trained / layout.pp
    optimizer = (8 if width == 4 else 12) * trained / config.pool("train").gpus
    sizes = {"weights": width * held, "gradients": 4 * trained_here, "optimizer": optimizer}
    return sizes | ({"reference": width * held} if config.reference_model else {})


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
    if config.algorithm.online:
        batch |= {
            "prompts_per_step": config.rows_per_step,
            "completions_per_step": config.batch.global_batch_size,
        }
        if "total_rows" in batch:
            batch["total_completions"] = batch["total_rows"] * config.algorithm.samples_per_row
    return batch


def describe(plan: dict[str, Any]) -> str:
    model, layout, batch = plan["model"], plan["layout"], plan["batch"]
    lines = [
        f"{plan['recipe']} on {model['name']} ({model['family']}, {model['parameters'] / 1e6:,.0f}M parameters)",
        "",
        "Pools",
    ]
    for pool in plan["pools"]:
        request = ", ".join(f"{key} {pool[key]}" for key in ("gpus", "nnodes", "partition", "gpu_type") if pool[key])
        memory = ", ".join(f"{name} {size:g}" for name, size in pool["gib_per_gpu"].items())
        lines += [
            f"  {' + '.join(pool['roles'])}: {request}",
            f"    GiB per GPU, before paging and activations: {memory}",
        ]
    sizes = " x ".join(f"{name.upper()} {layout[name]}" for name in ("tp", "pp", "cp", "dp"))
    lines += [
        "",
        "Layout of the train role",
        f"  {sizes}" + f", experts over {layout['ep']} GPUs" * (layout["ep"] > 1),
    ]
    lines += [f"  layers per stage: {layout['layers_per_stage']}"] * (layout["pp"] > 1)
    lines += [
        "",
        "Batches",
        *(f"  {line}" for line in _describe_batch(batch)),
        "",
        f"Run folder: {plan['output_dir']}",
    ]
    lines += [f"Note: {notice}" for notice in plan["notices"]]
    return "\n".join([*lines, "", "Batch script of `hetsuite submit`", plan["batch_script"] or "none"])


def _describe_batch(batch: dict[str, Any]) -> list[str]:
    rows, online = batch["rows_per_step"], "completions_per_step" in batch
    if online:
        completions = batch["completions_per_step"]
        lines = [f"each step: {rows} prompts x {completions // rows} generations = {completions} completions"]
    else:
        lines = [f"each step: {rows} rows"]
    if "rows" not in batch:
        return (
            [*lines, f"at most {batch['steps']} steps"]
            if batch["steps"]
            else [*lines, "the steps follow from the rows: `hetsuite data` counts them"]
        )
    total = (
        f"{batch['total_rows']} prompts, {batch['total_completions']} completions"
        if online
        else f"{batch['total_rows']} rows"
    )
    return [
        *lines,
        f"data: {batch['rows']} training rows and {batch['validation_rows']} validation rows, before any is dropped",
        f"in all: {batch['steps']} steps, {total}, {batch['epochs']:g} epochs",
    ]
