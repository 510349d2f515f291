"""Kill a run's processes at seeded random moments, and compare its end with an unbroken run's."""

import functools
import json
import random
import signal
import time
from dataclasses import dataclass

import psutil

from suite.checkpoint.run_folder import read_status
from suite.config.online import RECIPES
from tests.support import tiny
from tests.support.commands import alive, until
from tests.support.harness import launch, read_lines, unmeasured, write_config

STEPS = 9
COMMON = dict(
    train_iters=STEPS, save_steps=3, save_total_limit=2, dataset_shuffle=True, lr_decay_style="cosine",
    lr_warmup_iters=2, split_dataset_ratio=0.2, max_restarts=1,
)  # fmt: skip
SMALL = dict(num_hidden_layers=2, max_position_embeddings=512)


def outcome(run):
    """What must not depend on failures: the metrics but for measurements, the samples, and each weight's bytes."""
    rows = unmeasured(read_lines(run / "logging.jsonl"))
    rows = [{key: str(value).removeprefix(str(run)) for key, value in row.items()} for row in rows]
    last = run / rows[-1]["last_model_checkpoint"].lstrip("/")
    weights = {path.relative_to(last): path.read_bytes() for path in last.rglob("*.safetensors")}
    assert weights
    samples = run / "completions.jsonl"
    return {"metrics": rows, "weights": weights, "samples": samples.exists() and samples.read_text()}


def logged_step(run):
    try:
        return max((json.loads(line)["step"] for line in (run / "logging.jsonl").read_text().splitlines()), default=0)
    except (OSError, ValueError):
        return 0


def finish(process, folder, status=0):
    process.join(500)
    output = (folder / "output.log").read_text()
    assert process.exitcode == status, output
    return output


@dataclass(frozen=True)
class Chaos:
    folder: object

    @functools.cache  # noqa: B019
    def model(self, seed=0):
        return tiny.save_model(self.folder / f"model-{seed}", seed=seed, **SMALL)

    def config(self, name, recipe):
        special = {
            "grpo": dict(rollout={"gpus": 1}),
            "gkd": dict(teacher={"gpus": 1, "model": self.model(1)}, lmbda=0.5),
            "sft": dict(train={"gpus": 2}),
            "dpo": dict(tuner_type="lora", lora_dropout=0.1),
            "generative_reranker": dict(generative_reranker_positive_token="y", generative_reranker_negative_token="n"),
        }
        rows = tiny.write_rows(self.folder / f"{recipe}.jsonl", recipe, count=24)
        return write_config(
            self.folder / name, self.model(), recipe=recipe, dataset=rows, **COMMON | special.get(recipe, {})
        )

    @functools.cache  # noqa: B019
    def unbroken(self, recipe):
        path = self.config(f"{recipe}-unbroken", recipe)
        finish(launch(path), path.parent)
        return outcome(path.parent / "run")

    def trial(self, seed):
        """Seeds go through the recipes in turn. Return what was done."""
        rng, recipe = random.Random(seed), sorted(RECIPES)[seed % len(RECIPES)]
        expected, path = self.unbroken(recipe), self.config(f"seed-{seed}", recipe)
        (hold := path.parent / f"hold-update-{STEPS - 1}").touch()  # so that the kill never comes after the end
        run, process = path.parent / "run", launch(path)
        moment = _await_moment(rng, run, process)
        workers = _workers(run)
        victim = "controller" if rng.random() < 0.4 else rng.choice(sorted(workers))
        (workers.get(victim) or psutil.Process(process.pid)).send_signal(signal.SIGKILL)
        saving = any(run.glob(".checkpoint-*.partial"))
        hold.unlink()
        if victim == "controller":
            finish(process, path.parent, -signal.SIGKILL)
            until(lambda: not alive(workers.values()), 60)
            process = launch(path)
        output = finish(process, path.parent)
        assert victim == "controller" or "Restart 1 of 1" in output, output
        for part, value in outcome(run).items():
            assert value == expected[part], f"seed {seed}: the {part} of {run} differ from an unbroken run's"
        return f"seed {seed}: {recipe}, killed {victim} {moment}" + ", with a checkpoint half written" * saving


def _await_moment(rng, run, process):
    kind, step = rng.choice(["step", "step", "save", "save", "start"]), rng.randint(1, STEPS - 4)
    until(lambda: read_status(run).get("workers") or not process.is_alive(), pause=0.002)
    if kind == "step":
        until(lambda: logged_step(run) >= step, pause=0.002)
    elif kind == "save":
        step = rng.choice([3, 6])
        until(lambda: any(run.glob(f"*checkpoint-{step}*")), pause=0.002)
    time.sleep(delay := rng.uniform(0, 0.06))
    after = {"step": f"step {step}", "save": f"the save of step {step} began", "start": "the workers connected"}
    return f"{delay * 1000:.0f} ms after {after[kind]}"


def _workers(run):
    return {f"{each['pool']}-{each['rank']}": psutil.Process(each["pid"]) for each in read_status(run)["workers"]}
