"""The hooks that run in the controller, in whole runs."""

import json
import os
import signal

import numpy as np
import pytest

from suite.batch.groups import branches
from tests.support import parity, reward
from tests.support.commands import until
from tests.support.harness import ROOT, launch, read_lines, train, unmeasured, write_config

FILE = ROOT / "tests" / "support" / "methods.py"
pytestmark = pytest.mark.slow


def settings(folder, **more):
    hooks = dict(
        curriculum=f"{FILE}:Bandit", advantage_estimator=f"{FILE}:rising", group_filter=f"{FILE}:short_answers"
    )
    sizes = dict(train_iters=5, save_steps=2, global_batch_size=8, beta=0, async_save=False)
    return dict(recipe="grpo", plugin_args={"log": str(folder / "calls.json")}, **hooks, **sizes, **more)


def run_to_the_end(path):
    process = launch(path)
    process.join(200)
    assert process.exitcode == 0, (path.parent / "output.log").read_text()


def killed_and_resumed(folder, model, **more):
    """The kill comes in step 4, when the hooks are well beyond the checkpoint of step 2."""
    path = write_config(folder, model, **settings(folder, **more))
    (folder / "hold-update-4").touch()
    process, calls = launch(path), folder / "calls.json"
    try:
        until(lambda: not process.is_alive() or (calls.exists() and '"observe", 4' in calls.read_text()))
        assert process.is_alive(), (folder / "output.log").read_text()
    finally:
        os.kill(process.pid, signal.SIGKILL)
        process.join()
    (folder / "hold-update-4").unlink()
    assert [each.name for each in (folder / "run").glob("checkpoint-*")] == ["checkpoint-2"]
    run_to_the_end(path)
    return json.loads(calls.read_text())


def test_stateful_hooks_killed_and_resumed_are_bit_identical(tmp_path, tiny_model):
    unbroken = train(tmp_path / "unbroken", tiny_model(), **settings(tmp_path / "unbroken"))
    calls = killed_and_resumed(tmp_path / "killed", tiny_model())
    run = tmp_path / "killed" / "run"

    assert calls == json.loads((unbroken.folder / "calls.json").read_text())
    assert parity.largest_difference(*map(parity.read_weights, (run / "checkpoint-5", unbroken.checkpoint))) == 0
    assert read_lines(run / "completions.jsonl") == unbroken.completions
    assert unmeasured(read_lines(run / "logging.jsonl"))[:-1] == unmeasured(unbroken.rows)[:-1]
    assert len(unbroken.column("method/score")) == 5

    baseline = 0
    for (groups, targets), logged in zip(unbroken.steps, unbroken.column("method/baseline"), strict=True):
        rewards = np.array(reward.varied([branch.tokens.tolist() for branch in branches(groups)]))
        baseline = (baseline + rewards.mean()) / 2
        assert logged == pytest.approx(baseline)
        for branch, own, advantages in zip(branches(groups), rewards, targets.advantages, strict=True):
            assert advantages == pytest.approx((own - baseline) * np.arange(1, branch.scored.sum() + 1))


def test_with_lag_each_step_is_still_chosen_once_and_observed_once(tmp_path, tiny_model):
    calls = killed_and_resumed(tmp_path, tiny_model(), max_lag=1, rollout={"gpus": 1}, lr=0)
    order = [f"{call[0][0]}{call[1]}" for call in calls]
    assert order == ["c1", "c2", "o1", "c3", "o2", "c4", "o3", "c5", "o4", "o5"]
    saved = json.loads((tmp_path / "run" / "checkpoint-2" / "method.json").read_text())["curriculum"]["chosen"]
    rows = read_lines(tmp_path / "rows.jsonl")
    assert calls[order.index("o3")][2] == [rows[number]["answer"] for number in saved["3"]]


@pytest.mark.parametrize("resamples", [1, 9])
def test_no_dropped_group_is_trained_on_and_validation_drops_none(tmp_path, tiny_model, resamples):
    rows = [{"prompt": f"{number}?", "answer": "x" * (1 if number == 5 or number > 11 else 12)} for number in range(16)]
    (path := tmp_path / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    keys = dict(group_filter=f"{FILE}:short_answers", max_resample_times=resamples, dataset=path, val_dataset=path)
    trace = train(tmp_path, tiny_model(), recipe="grpo", beta=0, **keys)

    assert trace.column("filtered_share") == [1, 0.75] and len(trace.column("eval_reward")) == 2
    trained = [bool(branch.scored.any()) for groups, _ in trace.steps for branch in branches(groups)]
    allowed = [row["prompt"] for row in rows if row["answer"] == "x"]
    prompts = [
        row["prompt"] if isinstance(row["prompt"], str) else row["prompt"][0]["content"] for row in trace.completions
    ]
    assert trained == [prompt in allowed for prompt in prompts]
    assert any(trained) and all(trained) == (resamples == 9)
