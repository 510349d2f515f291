"""Trouble a run at seeded random moments, and compare its end with an unbroken run's."""

import contextlib
import functools
import json
import random
import re
import signal
import time
from dataclasses import dataclass

import psutil

from suite.checkpoint.checkpoints import Checkpoint
from suite.checkpoint.damage import is_state
from suite.checkpoint.run_folder import read_status
from suite.config.online import RECIPES
from tests.support import tiny
from tests.support.commands import alive, start, until
from tests.support.harness import launch, read_lines, unmeasured, write_config

STEPS = 9
COMMON = dict(
    train_iters=STEPS, save_steps=3, save_total_limit=2, dataset_shuffle=True, lr_decay_style="cosine",
    lr_warmup_iters=2, split_dataset_ratio=0.2, max_restarts=1,
)  # fmt: skip
SMALL = dict(num_hidden_layers=2, max_position_embeddings=512)
REWARDED = ("grpo", "ppo")
FALLIBLE_REWARD = """
import json, pathlib
from tests.support import reward
here = pathlib.Path(__file__).parent

def varied(completion_ids):
    if (here / "failing").exists():
        with (here / "calls").open("a") as calls:
            calls.write(".")
        if (here / "calls").stat().st_size in range(*json.loads((here / "failing").read_text())):
            raise ConnectionError("the judge is down")
    return reward.varied(completion_ids)
"""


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
            "grpo": dict(rollout={"gpus": 2}),
            "gkd": dict(teacher={"gpus": 1, "model": self.model(1)}, lmbda=0.5),
            "sft": dict(train={"gpus": 2}),
            "dpo": dict(tuner_type="lora", lora_dropout=0.1),
            "generative_reranker": dict(generative_reranker_positive_token="y", generative_reranker_negative_token="n"),
        }
        rows = tiny.write_rows(self.folder / f"{recipe}.jsonl", recipe, count=24)
        folder, settings = self.folder / name, COMMON | special.get(recipe, {})
        if recipe in REWARDED:
            folder.mkdir()
            (folder / "fallible.py").write_text(FALLIBLE_REWARD)
            settings |= {"reward_funcs": [f"{folder}/fallible.py:varied"]}
        return write_config(folder, self.model(), recipe=recipe, dataset=rows, **settings)

    @functools.cache  # noqa: B019
    def unbroken(self, recipe):
        path = self.config(f"{recipe}-unbroken", recipe)
        finish(launch(path), path.parent)
        return outcome(path.parent / "run")

    def trial(self, seed, trouble=None):
        """Seeds go through the troubles and the recipes in turn. Return what was done."""
        trouble = trouble or KINDS[seed % len(KINDS)]
        if trouble == "partial":
            return f"seed {seed}: grpo, {self._partial_trial(seed)}"
        recipes = ["grpo"] if trouble == "replica" else REWARDED if trouble == "reward" else sorted(RECIPES)
        recipe = recipes[(seed // len(KINDS) if trouble == "reward" else seed) % len(recipes)]
        expected, path = self.unbroken(recipe), self.config(f"{trouble}-{seed}", recipe)
        done = TROUBLES[trouble](random.Random(seed), path, path.parent / "run")
        for part, value in outcome(path.parent / "run").items():
            assert value == expected[part], f"seed {seed}: the {part} of {path} differ from an unbroken run's: {done}"
        return f"seed {seed}: {recipe}, {done}"

    def _partial_trial(self, seed):
        """Such a run does not repeat, but it must train an unbroken one's prompts, each as often, within the lag."""
        rng, path = random.Random(seed), self.config(f"partial-{seed}", "grpo")
        path.write_text(path.read_text() + "partial_rollouts: true\nmax_lag: 2\n")
        done = rng.choice([_kill, _lose_replicas])(rng, path, run := path.parent / "run")
        found, expected = (
            sorted(str(json.loads(line)["prompt"]) for line in each["samples"].splitlines())
            for each in (outcome(run), self.unbroken("grpo"))
        )
        assert found == expected, f"seed {seed}: {path} trained other prompts than an unbroken run: {done}"
        assert max(row.get("lag", 0) for row in read_lines(run / "logging.jsonl")) <= 2
        return f"with partial rollouts, {done}"


def _launch_held(path, *overrides):
    """The run waits in its last step but one until the file is removed, so that no trouble comes after its end."""
    (hold := path.parent / f"hold-update-{STEPS - 1}").touch()
    return launch(path, *overrides), hold


def _kill(rng, path, run):
    process, hold = _launch_held(path)
    moment = _await_moment(rng, run, process)
    saving = any(run.glob(".checkpoint-*.partial"))
    victim, _ = _kill_and_finish(rng, path, run, process, hold)
    return f"killed {victim} {moment}" + ", with a checkpoint half written" * saving


def _kill_and_finish(rng, path, run, process, hold):
    workers = _workers(run)
    victim = "controller" if rng.random() < 0.4 else rng.choice(sorted(workers))
    (workers.get(victim) or psutil.Process(process.pid)).send_signal(signal.SIGKILL)
    hold.unlink()
    if victim == "controller":
        finish(process, path.parent, -signal.SIGKILL)
        until(lambda: not alive(workers.values()), 60)
        process = launch(path)
    output = finish(process, path.parent)
    assert victim == "controller" or re.search(
        "Restart 1 of 1" + "|A replica is lost" * ("rollout" in victim), output
    ), output
    return victim, output


def _lose_replicas(rng, path, run):
    """One or both, killed or frozen, while a further one joins from a process of its own."""
    process, hold = _launch_held(path, "stall_timeout=8")
    until(lambda: logged_step(run) >= 1, pause=0.002)
    joiner = start("join", run, "rollout.gpus=1") if rng.random() < 0.5 else None
    moment = _await_moment(rng, run, process)
    victims = rng.sample(["rollout-0", "rollout-1"], rng.choice([1, 2]))
    numbers = [rng.choice([signal.SIGKILL, signal.SIGSTOP]) for _ in victims]
    workers = _workers(run)
    for victim, number in zip(victims, numbers, strict=True):
        workers[victim].send_signal(number)
    if joiner:
        until(lambda: "has joined" in (path.parent / "output.log").read_text())
    hold.unlink()
    output = finish(process, path.parent)
    assert "Restart" not in output and not alive(workers.values()), output
    assert not joiner or joiner.wait(60) == 0, joiner.stdout.read()
    sent = " and ".join(f"{number.name} to {victim}" for victim, number in zip(victims, numbers, strict=True))
    return f"sent {sent} {moment}" + ", with a joiner" * bool(joiner)


def _damage(rng, path, run):
    process, hold = _launch_held(path, "async_save=false")  # or the held run might never name its second checkpoint
    until(lambda: logged_step(run) == 7 or not process.is_alive(), pause=0.002)
    time.sleep(rng.uniform(0, 0.06))
    newest = run / "checkpoint-6"
    saved = Checkpoint.open(newest).record.files
    name = rng.choice([*(name for name in saved if is_state(name) and saved[name].size), "hetsuite.json"])
    data = bytearray((newest / name).read_bytes())
    how = "cut" if name == "hetsuite.json" else rng.choice(["cut", "removed", "flipped a bit of"])
    place = rng.randrange(len(data))
    data[place] ^= 1
    (newest / name).write_bytes(data[:place] if how == "cut" else data)
    if how == "removed":
        (newest / name).unlink()
    victim, output = _kill_and_finish(rng, path, run, process, hold)
    assert f"Warning: {newest / name}" in output, output
    return f"{how} {name} of the newest checkpoint, and killed {victim}"


def _fail_a_reward(rng, path, run):
    """Once, which another call mends, or until the run has ended."""
    first, count = rng.randint(1, STEPS + 4), rng.choice([1, 1000])
    (failing := path.parent / "failing").write_text(json.dumps([first, first + count]))
    output = finish(launch(path), path.parent, 0 if count == 1 else 1)
    assert len((path.parent / "calls").read_text()) > first and (count == 1 or "the judge is down" in output), output
    if count > 1:
        failing.unlink()
        finish(launch(path), path.parent)
    return f"failed a reward {'once at' if count == 1 else 'for good from'} its call {first}"


def _fill_the_disk(rng, path, run):
    """As a limit on the size of files, which needs no privileges: for all of them, or for those of the weights."""
    process, hold = _launch_held(path)
    moment = _await_moment(rng, run, process)
    size, seconds = rng.choice([0, 30_000]), rng.uniform(0.2, 2)
    victims = [psutil.Process(process.pid), *(_workers(run).values() if size else ())]
    _limit_files(victims, size)
    hold.unlink()
    process.join(seconds)
    _limit_files(victims, psutil.RLIM_INFINITY)
    process.join(500)
    if ended := process.exitcode:
        finish(process, path.parent, 1)
    if ended or not read_lines(run / "logging.jsonl")[-1].get("last_model_checkpoint"):
        finish(launch(path), path.parent)
    return f"filled the disk for {seconds:.1f} s from {moment}, which {'ended' if ended else 'did not end'} the run"


def _limit_files(processes, size):
    for process in processes:
        with contextlib.suppress(psutil.NoSuchProcess):
            process.rlimit(psutil.RLIMIT_FSIZE, (size, psutil.RLIM_INFINITY))


TROUBLES = {
    "kill": _kill,
    "damage": _damage,
    "reward": _fail_a_reward,
    "disk": _fill_the_disk,
    "replica": _lose_replicas,
}
KINDS = [*TROUBLES, "partial"]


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
    until(lambda: read_status(run).get("workers"))  # a tiny run takes many steps between two writes of its status
    return {f"{each['pool']}-{each['rank']}": psutil.Process(each["pid"]) for each in read_status(run)["workers"]}
