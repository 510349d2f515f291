"""What a config would do, worked out without torch and without starting anything."""

import shlex
import sys
from collections.abc import Iterator
from typing import Any

from launchers.slurm.checks import check_request
from launchers.slurm.job import batch_script, components, sized_pools
from launchers.slurm.sizing import ResourceRequest
from launchers.submit.freeze import method_notices
from launchers.submit.plan_times import describe_times, estimate_times
from suite.checkpoint.earlier_runs import references
from suite.common.errors import ConfigError
from suite.config.config import Config
from suite.config.layouts import stage_layers
from suite.config.placement import Pool
from suite.config.sections import Layout
from suite.config.slurm import SlurmSettings
from suite.data.check import count_rows
from suite.memory.communicators import communicators
from suite.memory.fit import advice, cache_warning, node_size
from suite.memory.gpus import GIB, MARGIN, sizes_of
from suite.memory.host_memory import host_needs
from suite.memory.rank import device_peaks, ranks
from suite.memory.workload import Workload
from suite.models.architecture import Architecture
from suite.timing.step import pool_phases


def make_plan(config: Config, models: dict[str, Architecture]) -> dict[str, Any]:
    model = models["policy"]
    for_slurm = any(pool.slurm != SlurmSettings() for pool in config.pools)
    job, layout, notices = components(config, ask_cluster=for_slurm), config.layout, list(config.notices)
    command = shlex.join([sys.executable, "-u", "-m", "submitit.core._submit", str(config.run.output_dir / "slurm")])
    notices += method_notices(config)
    for key, reference in references(config).items():
        notices.append(f"`{key}: {reference}` is chosen when the run starts.")
    script = None
    try:
        script = batch_script(config, job, command)
        if for_slurm:
            check_request(config, job)
    except ConfigError as error:
        notices.append(f"`run` works, but `submit` would refuse: {error}")
    sized = list(sized_pools(config, job))
    pools = [_pool(config, models, pool, request) for pool, request in sized]
    nodes = {pool.name: node_size(pool, pool.gpus // (pool.nnodes or 1)) for pool, _ in sized}
    fitting = not any(pool["memory"]["warning"] for pool in pools)
    return {
        "recipe": config.recipe_name,
        "model": {"name": config.model.model, "family": model.family, "parameters": model.parameters},
        "pools": pools,
        "plugins": _plugins(config),
        "time_estimate": estimate_times(config, models, nodes, fitting),
        "layers_per_stage": stage_layers(layout, model.layers),
        "batch": _batch(config),
        "memory_assumes": {
            "longest_sequence": Workload.of(config, model).longest,
            "guessed": config.data.max_length is None,
        },
        "output_dir": str(config.run.output_dir),
        "notices": notices,
        "batch_script": script,
    }


def _plugins(config: Config) -> dict[str, Any]:
    slurm = config.pools[0].slurm
    return {"processes": sum(config.plugin_processes), "cpus": slurm.plugin_cpus, "partition": slurm.plugin_partition}


def _describe_plugins(plugins: dict[str, Any]) -> Iterator[str]:
    where = (
        f"in a component of their own, in {plugins['partition']}" if plugins["partition"] else "beside the controller"
    )
    if plugins["cpus"]:
        yield f"Your code: up to {plugins['processes']} processes, with {plugins['cpus']} CPUs {where}."
    elif plugins["processes"] > 1:
        yield f"Your code: up to {plugins['processes']} processes {where}. `slurm.plugin_cpus` reserves CPUs for them."


def _pool(config: Config, models: dict[str, Architecture], pool: Pool, request: ResourceRequest) -> dict[str, Any]:
    layout = config.pool_layout(pool)
    return {
        "roles": list(pool.roles),
        "gpus": pool.gpus,
        "layout": layout and _sizes(layout, pool.gpus),
        "nnodes": pool.nnodes,
        "partition": pool.slurm.partition,
        "gpu_type": pool.slurm.gpu_type,
        "cpus_per_gpu": request.cpus_per_gpu[pool.name],
        "mem": request.mem,
        **_memory(config, models, config.pool(pool.name), pool.nnodes or 1),
    }


def _sizes(layout: Layout, gpus: int) -> dict[str, int]:
    return {name: getattr(layout, name) for name in ("tp", "pp", "vpp", "cp", "ep")} | {"dp": layout.dp(gpus)}


def _memory(config: Config, models: dict[str, Architecture], pool: Pool, nodes: int) -> dict[str, Any]:
    workers = ranks(config, models, pool)
    peaks, host = device_peaks(workers), host_needs(config, models, pool, nodes)
    fullest = max(workers, key=lambda worker: worker.peak)
    per_node = pool.gpus // nodes

    def busy_seconds(changed: Config, resized: Pool) -> float:
        return sum(pool_phases(changed, models, resized, node_size(pool, per_node)).values())

    warning, overrides = advice(config, models, pool, per_node, busy_seconds) or (None, [])
    return {
        "gib_per_gpu": {name: _gib(part.size) for name, part in fullest.parts.items()},
        "memory": {
            "phases_gib": {phase: _gib(size) for phase, size in peaks.items()},
            "peak_gib": _gib(fullest.peak),
            "needed_gib": _gib(fullest.needed(fullest.peak)) if fullest.gpu else None,
            "gpu_gib": _gib(fullest.size) if sizes_of(pool.slurm) and fullest.gpu else None,
            "overhead_gib": _gib(fullest.overhead) if fullest.gpu else None,
            "communicators": communicators(config, models, pool) if fullest.gpu else [],
            "margin": MARGIN,
            "kv_cache": {
                name: {
                    "sequences": sampler.sequences,
                    "wanted": sampler.wanted,
                    "warning": cache_warning(fullest, name),
                }
                for name, sampler in fullest.samplers.items()
            },
            "host_gib": _gib(sum(host.values())),
            "host_parts_gib": {name: _gib(size) for name, size in host.items()},
            "warning": warning,
            "suggestion": overrides,
        },
    }


def _gib(size: float) -> float:
    return round(size / GIB, 2)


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
    lines += [line for text in _describe_plugins(plan["plugins"]) for line in ("", text)]
    assumed = plan["memory_assumes"]
    lines += ["", f"Memory is estimated for sequences of {assumed['longest_sequence']} tokens."]
    if assumed["guessed"]:
        lines[-1] += " That is a guess: `max_length` makes it a bound."
    if checked := [pool["memory"] for pool in plan["pools"] if pool["memory"]["gpu_gib"]]:
        margin = checked[0]["margin"]
        lines.append(f"A pool fits if it leaves a margin of {margin:.0%} of each GPU, which only vLLM's cache may use.")
    if times := plan["time_estimate"]:
        lines += [
            "",
            "Estimated times, for lengths spread evenly up to their limits",
            *_indented(describe_times(times)),
        ]
    lines += ["", "Batches", *_indented(_describe_batch(plan["batch"])), "", f"Run folder: {plan['output_dir']}"]
    lines += [f"Note: {notice}" for notice in plan["notices"]]
    for memory in (pool["memory"] for pool in plan["pools"]):
        lines += [f"Warning: {part['warning']}" for part in (memory, *memory["kv_cache"].values()) if part["warning"]]
    return "\n".join([*lines, "", "Batch script of `hetsuite submit`", plan["batch_script"] or "none"])


def _indented(lines: Iterator[str]) -> list[str]:
    return [f"  {line}" for line in lines]


def _describe_pool(pool: dict[str, Any]) -> Iterator[str]:
    yield ", ".join(f"{key} {pool[key]}" for key in ("gpus", "nnodes", "partition", "gpu_type") if pool[key])
    if layout := pool["layout"]:
        sizes = " x ".join(f"{name.upper()} {layout[name]}" for name in ("tp", "pp", "cp", "dp"))
        yield f"{sizes}, experts over {layout['ep']} GPUs" if layout["ep"] > 1 else sizes
    memory = pool["memory"]
    yield f"GiB per GPU, by part: {_listed(pool['gib_per_gpu'])}"
    yield f"GiB per GPU, by phase: {_listed(memory['phases_gib'])}"
    if memory["needed_gib"]:
        count = len(memory["communicators"])
        yield f"GiB per GPU for CUDA's own: {memory['overhead_gib']:.1f} (NCCL communicators: {count})"
        has = f"of {memory['gpu_gib']:.1f}" if memory["gpu_gib"] else "(`slurm.gpu_memory_gb` would have it checked)"
        yield f"GiB per GPU, at the peak and with CUDA's own: {memory['needed_gib']:.1f} {has}"
    for name, cache in memory["kv_cache"].items():
        yield f"KV cache of each {name}: {cache['sequences']} longest sequences at once, of {cache['wanted']} to do"
    yield f"GiB of host memory per node: {memory['host_gib']:.1f} ({_listed(memory['host_parts_gib'])})"


def _listed(sizes: dict[str, float]) -> str:
    return ", ".join(f"{name} {size:.{1 if size >= 1 else 2}f}" for name, size in sizes.items())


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
    total = f"{batch['total_rows']} rows"
    if completions:
        total = f"{batch['total_rows']} prompts, {batch['total_completions']} completions"
    yield f"in all: {batch['steps']} steps, {total}, {batch['epochs']:g} epochs"
