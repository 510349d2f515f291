import itertools
import json
import math
import statistics

import numpy as np
import pytest

from suite.checkpoint.checkpoints import Checkpoints
from suite.client.evaluation import pass_at
from suite.common.errors import ConfigError, RunError
from suite.config.load import load_config
from tests.support import tiny
from tests.support.harness import read_lines, train, write_config

REWARDS = """
import pathlib

def even(completion_ids): return [float(sum(ids) % 2 == 0) for ids in completion_ids]
def third(completion_ids): return [float(sum(ids) % 3 == 0) for ids in completion_ids]

def judge(completion_ids, trainer_state):
    if trainer_state.global_step == 2 and pathlib.Path(__file__).with_suffix(".down").exists():
        raise ConnectionError("the judge is down")
    return [sum(ids) % 7 for ids in completion_ids]
"""


def share_of_subsets_that_pass(verdicts, k):
    return statistics.fmean(map(any, itertools.combinations(verdicts, k)))


def test_pass_at_k_is_the_share_of_subsets_that_hold_a_pass():
    for k in range(1, 7):
        expected = [share_of_subsets_that_pass([True] * passes + [False] * (6 - passes), k) for passes in range(7)]
        assert pass_at(k, np.full(7, 6), np.arange(7)) == pytest.approx(expected)
    assert np.isnan(pass_at(3, np.array([2, 0]), np.array([1, 0]))).all()


def write_tasks(path, *tasks):
    rows = [{"question": f"{path.stem}{number}", "task": task} for number, task in enumerate(tasks)]
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


@pytest.mark.slow
def test_named_sets_and_tasks_get_the_metrics_of_their_saved_samples(tmp_path, tiny_model):
    (tmp_path / "mine.py").write_text(REWARDS)
    trace = train(
        tmp_path, tiny_model(), recipe="grpo", train_iters=1, beta=0,
        dataset=write_tasks(tmp_path / "train.jsonl", *"abab"),
        val_dataset={"x": write_tasks(tmp_path / "x.jsonl", *"aabab"), "y": write_tasks(tmp_path / "y.jsonl", *"bb")},
        reward_funcs=[f"{tmp_path}/mine.py:{name}" for name in ("even", "third")],
        task_rewards={"a": "even", "b": "third"}, eval_num_generations=5, metric_for_best_model="eval_x/pass@3",
    )  # fmt: skip
    logged, samples = trace.rows[-1], read_lines(tmp_path / "run/validation/step-1.jsonl")
    assert len(samples) == 7 * 5 and "tasks/b/rewards/third" in trace.rows[1]
    assert all(
        each["passed"] == (sum(each["completion_ids"]) % {"a": 2, "b": 3}[each["task"]] == 0) for each in samples
    )
    groups = [samples[start : start + 5] for start in range(0, len(samples), 5)]
    selections = {
        "": {},
        "x/": {"validation_set": "x"},
        "y/": {"validation_set": "y"},
        "tasks/b/": {"task": "b"},
        "x/tasks/a/": {"validation_set": "x", "task": "a"},
    }
    for prefix, wanted in selections.items():
        verdicts = [[each["passed"] for each in group] for group in groups if wanted.items() <= group[0].items()]
        assert logged[f"eval_{prefix}reward"] == pytest.approx(np.mean(verdicts))
        for k in range(1, 6):
            chances = [share_of_subsets_that_pass(each, k) for each in verdicts]
            assert logged[f"eval_{prefix}pass@{k}"] == pytest.approx(statistics.fmean(chances))
            error = statistics.stdev(chances) / math.sqrt(len(chances))
            assert logged[f"eval_{prefix}pass@{k}_stderr"] == pytest.approx(error)
    assert logged["best_metric"] == logged["eval_x/pass@3"]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"eval_pass_k": [3, 5]}, "pass@5 needs 5 completions of each validation prompt, and there are 4"),
        ({"metric_for_best_model": "x/pass@8"}, "Raise `eval_num_generations`"),
        ({"val_dataset": {"a/b": "rows.jsonl"}}, "'a/b' cannot name a set"),
        ({"val_dataset": {"a": []}}, "the set a has no source"),
        ({"split_rewards": True}, "Set `reward_workers` to 2 or more"),
    ],
)
def test_validation_that_cannot_be_done_is_refused(tmp_path, settings, message):
    with pytest.raises(ConfigError, match=message):
        load_config(write_config(tmp_path, "org/model", recipe="grpo", **settings))


@pytest.mark.parametrize(
    ("metric", "higher"), [("x/loss", False), ("eval_tool_errors", False), ("rewards/loss", True), ("x/pass@1", True)]
)
def test_the_best_checkpoints_direction_follows_the_metric(tmp_path, metric, higher):
    config = load_config(write_config(tmp_path, "org/model", recipe="grpo", metric_for_best_model=metric))
    assert config.higher_is_better == higher


@pytest.mark.slow
def test_a_failing_reward_ends_the_run_after_saving_its_steps(tmp_path, tiny_model):
    (tmp_path / "mine.py").write_text(REWARDS)
    rows = tiny.write_rows(tmp_path / "rows.jsonl", "grpo")
    settings = dict(recipe="grpo", dataset=rows, train_iters=3, reward_funcs=f"{tmp_path}/mine.py:judge", beta=0)
    unbroken = train(tmp_path / "unbroken", tiny_model(), **settings)
    (tmp_path / "mine.down").touch()
    with pytest.raises(RunError, match="the judge is down"):
        train(tmp_path / "broken", tiny_model(), reward_retries=0, **settings)
    (tmp_path / "mine.down").unlink()
    resumed = train(tmp_path / "broken", tiny_model(), **settings)
    assert len(resumed.steps) == 1
    assert (resumed.checkpoint / "model.safetensors").read_bytes() == (
        unbroken.checkpoint / "model.safetensors"
    ).read_bytes()


@pytest.mark.slow
@pytest.mark.parametrize(
    "settings",
    [
        pytest.param(dict(train_iters=3, save_steps=2), id="save"),
        pytest.param(dict(train_iters=3, eval_steps=2), id="no-save", marks=pytest.mark.thorough),
        pytest.param(dict(train_iters=2, tuner_type="lora"), id="last", marks=pytest.mark.thorough),
    ],
)
def test_a_validation_that_failed_is_repeated_on_resuming(tmp_path, tiny_model, settings):
    def outcome(name):
        trace = train(tmp_path / name, tiny_model(), tensors=False, reward_retries=0, beta=0, **settings)
        saved = [each.progress for each in Checkpoints(tmp_path / name / "run").all() if not each.progress.temporary]
        return [(row["step"], row.get("eval_reward")) for row in trace.rows], saved

    (tmp_path / "mine.py").write_text(REWARDS)
    rows = tiny.write_rows(tmp_path / "rows.jsonl", "grpo")
    settings = settings | dict(recipe="grpo", dataset=rows, val_dataset=rows, reward_funcs=f"{tmp_path}/mine.py:judge")
    unbroken = outcome("unbroken")
    (tmp_path / "mine.down").touch()
    with pytest.raises(RunError, match="the judge is down"):
        outcome("broken")
    assert Checkpoints(tmp_path / "broken" / "run").latest().progress.owed
    (tmp_path / "mine.down").unlink()
    assert outcome("broken") == unbroken
