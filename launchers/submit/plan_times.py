"""The estimated times in a plan, and their text."""

import shlex
from collections.abc import Iterator, Mapping
from typing import Any

from suite.config.config import Config
from suite.memory.communicators import Models
from suite.memory.rank import on_gpus
from suite.timing.rates import ASSUMED_GPU, known_gpu
from suite.timing.step import pool_phases, step_seconds
from suite.timing.tuning import tune


def estimate_times(config: Config, models: Models, nodes: Mapping[str, int], fitting: bool) -> dict[str, Any] | None:
    """None unless the run trains on GPUs. Faster settings are sought only for a run whose pools are `fitting`."""
    if config.inference or not all(on_gpus(config, pool) for pool in config.pools):
        return None
    phases = {pool.name: pool_phases(config, models, pool, nodes[pool.name]) for pool in config.pools}
    step = step_seconds((sum(own.values()) for own in phases.values()), config.batches_ahead)
    faster = tune(config, models, nodes) if fitting else None
    pools = {
        pool.name: {
            "gpu_type": pool.slurm.gpu_type if known_gpu(pool.slurm) else ASSUMED_GPU,
            "phase_seconds": {name: _rounded(seconds) for name, seconds in phases[pool.name].items()},
            "idle_share": round(1 - sum(phases[pool.name].values()) / step, 3),
        }
        for pool in config.pools
        if phases[pool.name]
    }
    return {
        "step_seconds": _rounded(step),
        "pools": pools,
        "suggestion": faster.overrides if faster else [],
        "suggested_step_seconds": _rounded(faster.seconds) if faster else None,
    }


def describe_times(times: dict[str, Any]) -> Iterator[str]:
    for name, pool in times["pools"].items():
        phases = ", ".join(f"{phase} {_short(seconds)}" for phase, seconds in pool["phase_seconds"].items())
        yield f"{name} pool, on {pool['gpu_type']}: {phases}; idle for {pool['idle_share']:.0%} of a step"
    yield f"each step: {_short(times['step_seconds'])}"
    if suggestion := times["suggestion"]:
        yield f"each step would take {_short(times['suggested_step_seconds'])} with: {shlex.join(suggestion)}"
        if any("max_lag" in override for override in suggestion):
            yield "a lag trains on samples of older weights, which changes the results"


def _rounded(seconds: float) -> float:
    return float(f"{seconds:.3g}")


def _short(seconds: float) -> str:
    return f"{seconds:.0f} s" if seconds >= 10 else f"{seconds:.2g} s" if seconds >= 0.01 else "under 0.01 s"
