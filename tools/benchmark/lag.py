"""Steps per minute of GRPO with `max_lag: 1` against `max_lag: 0`, with one CPU core for each of the two pools.

Run it with .venv/bin/python on an otherwise idle machine. The case makes sampling about as long as training.
"""

import argparse
import contextlib
import io
import json
import os
import statistics
import sys
import tempfile
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from launchers.start.local import LocalLauncher
from suite.config.placement import Pool
from suite.controller import training
from suite.controller.preflight import load_checked
from suite.rpc.launcher import Process, Ticket

CASE = {
    "recipe": "grpo",
    "model": "HuggingFaceTB/SmolLM2-135M-Instruct",
    "device": "cpu",
    "train": {"gpus": 1},
    "rollout": {"gpus": 1},
    "reward_funcs": f"{Path(__file__).resolve().with_name('reward.py')}:never_constant",
    "system": "Be thorough.",
    "global_batch_size": 14,
    "num_generations": 14,
    "max_completion_length": 28,
    "temperature": 1.0,
    "beta": 0.0,
    "lr": 1e-6,
    "lr_decay_style": "constant",
    "dataset_shuffle": False,
    "logging_steps": 1,
    "no_save_optim": True,
}
TOPICS = ("rivers", "bridges", "bees", "clocks", "deserts", "ships", "maps", "bread")


class OneCoreEach(LocalLauncher):
    def start(self, pool: Pool, ticket: Ticket, ranks: range) -> list[Process]:
        """A process inherits the cores of the thread that starts it."""
        cores = sorted(os.sched_getaffinity(0))
        os.sched_setaffinity(0, [cores[pool.name == "rollout"]])
        try:
            return super().start(pool, ticket, ranks)
        finally:
            os.sched_setaffinity(0, cores)


def logged_rows(folder: Path, settings: dict[str, Any], prompts: Iterable[dict[str, Any]]) -> list[dict[str, Any]]:
    """Train, and return the metrics of every step."""
    if len(os.sched_getaffinity(0)) < 2:
        sys.exit("This needs two CPU cores.")
    os.environ.update(OMP_NUM_THREADS="1", HF_HUB_DISABLE_TELEMETRY="1", CUDA_VISIBLE_DEVICES="")
    (folder / "rows.jsonl").write_text("\n".join(map(json.dumps, prompts)))
    paths = {"dataset": f"{folder}/rows.jsonl", "output_dir": str(folder)}
    (folder / "config.yaml").write_text(json.dumps(settings | paths))
    config, _ = load_checked(folder / "config.yaml", ())
    with contextlib.redirect_stdout(io.StringIO()):
        training.train(config, OneCoreEach(config.pools))
    return list(map(json.loads, (folder / "logging.jsonl").read_text().splitlines()))


def timed_rows(max_lag: int, steps: int) -> list[dict[str, Any]]:
    """Without the first step, which warms up, and the last, beside which nothing is left to sample."""
    prompts = ({"prompt": f"Write a long essay about {topic}."} for topic in TOPICS)
    with tempfile.TemporaryDirectory() as folder:
        return logged_rows(Path(folder), CASE | {"max_lag": max_lag, "train_iters": steps + 2}, prompts)[1:-1]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=5, help="timed at each lag")
    steps = parser.parse_args().steps
    phases, seconds = ("generate", "train", "publish", "wait"), []
    print(f"| `max_lag` | Steps a minute | Against lag 0 | {' | '.join(phases)} | Mean length |\n" + "|---" * 8 + "|")
    for max_lag in (0, 1):
        rows = timed_rows(max_lag, steps)
        keys = ("step_time", "completion_length", *(f"time/{name}" for name in phases))
        step, length, *spent = (statistics.fmean(row.get(key, 0) for row in rows) for key in keys)
        seconds.append(step)
        cells = [f"{60 / step:.1f}", f"{seconds[0] / step:.2f}x", *(f"{each:.1f} s" for each in spent), f"{length:.1f}"]
        print(f"| {max_lag} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
