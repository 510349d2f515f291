"""RUN:best and RUN:last, without Slurm."""

import json
import shutil
from pathlib import Path

import pytest
import torch

import hetsuite
from launchers.submit.chain import awaited_jobs
from launchers.submit.run_lock import record_queued
from suite.checkpoint.earlier_runs import choose, resolved
from suite.common.errors import ConfigError
from suite.controller.preflight import load_checked
from suite.controller.training import check_inputs
from tests.support import parity
from tests.support.harness import train, write_config


@pytest.fixture
def load(tmp_path):
    return lambda name, model, **settings: load_checked(write_config(tmp_path / name, model, **settings), ())[0]


def test_a_queued_runs_base_model_stands_in(load, tmp_path, tiny_model, monkeypatch):
    monkeypatch.chdir(tmp_path)
    record_queued(load("sft", tiny_model(), split_dataset_ratio=0.25), "7")
    record_queued(load("rm", tiny_model("qwen3"), recipe="rm"), "8")
    config = load("grpo", "sft/run:best", recipe="grpo", reward_model="./rm/run/:last")
    assert (config.models["policy"], config.models["reward"]) == (str(tiny_model()), str(tiny_model("qwen3")))
    check_inputs(config)
    assert f"`model: {tmp_path}/sft/run:best` is chosen when the run starts." in hetsuite.plan(config.name)["notices"]
    with pytest.raises(ConfigError, match=f"has none yet. To wait for it, add --after {tmp_path}/(sft|rm)/run"):
        awaited_jobs(config, [])
    for settings, message in (
        (dict(reward_model="rm/run:best"), "does not validate.*Write :last"),
        (dict(reward_model="sft/run:last"), "recipe is sft. Name one that trains a reward model"),
        (dict(ref_model="rm/run:last"), "recipe is rm. Name one that trains a language model"),
        (dict(teacher_model="nowhere:last"), "`teacher_model: nowhere:last`.*Submit that run first"),
    ):
        with pytest.raises(ConfigError, match=message):
            load("grpo", tiny_model(), recipe="grpo", **settings)


@pytest.mark.slow
def test_adapters_are_merged_and_a_resumed_run_keeps_its_choice(load, tmp_path, tiny_model):
    lora = dict(tuner_type="lora", merge_lora=False, save_steps=1, train_iters=3)
    first = train(tmp_path / "first", tiny_model(), tensors=False, **lora).checkpoint.parent
    later = tmp_path / "later" / "run"
    (first / "checkpoint-3").rename(tmp_path / "not yet")
    later.mkdir(parents=True)
    chosen = resolved(load("later", f"{first}:last")).model.model
    merged = hetsuite.export(first, checkpoint=2)
    torch.testing.assert_close(parity.read_weights(Path(chosen)), parity.read_weights(merged), rtol=0, atol=0)

    shutil.copytree(first / "checkpoint-1", later / "checkpoint-1")  # as if the later run had saved
    (tmp_path / "not yet").rename(first / "checkpoint-3")
    assert resolved(load("later", f"{first}:last")).model.model == chosen
    shutil.rmtree(later / "checkpoint-1")
    assert resolved(load("later", f"{first}:last")).model.model.endswith("checkpoint-3-merged")

    with pytest.raises(ConfigError, match="no validation rows"):
        load("later", f"{first}:best")
    for path in first.glob("checkpoint-?/hetsuite.json"):
        record = json.loads(path.read_text())
        path.write_text(json.dumps(record | {"progress": record["progress"] | {"temporary": True}}))
    with pytest.raises(ConfigError, match="saved only by the clock or for a stop.*Choose from 1, 2, 3, last"):
        choose(first, "best")


@pytest.mark.slow
def test_teachers_and_the_judge_may_come_from_earlier_runs(load, tmp_path, tiny_model):
    done = train(tmp_path / "done", tiny_model(), tensors=False).checkpoint
    record_queued(load("queued", tiny_model("qwen3")), "7")
    teachers = {"a": f"{done.parent}:last", "b": str(tiny_model("qwen2"))}
    queued = f"{tmp_path}/queued/run:last"
    config = load("later", tiny_model(), recipe="grpo", teachers=teachers | {"c": queued}, judge={"model": queued})
    assert config.models["teacher.c"] == config.models["judge"] == str(tiny_model("qwen3"))
    assert f"`judge.model: {queued}` is chosen when the run starts." in hetsuite.plan(config.name)["notices"]

    (tmp_path / "later" / "run").mkdir()
    config = resolved(load("later", tiny_model(), recipe="grpo", teachers=teachers, judge={"model": teachers["a"]}))
    wanted = {"policy": tiny_model(), "teacher.a": done, "teacher.b": tiny_model("qwen2"), "judge": done}
    assert {part: Path(config.models[part]) for part in wanted} == wanted
    with pytest.raises(ConfigError, match=r"`teachers\.a\.model: nowhere:last`.*Submit that run first"):
        load("later", tiny_model(), recipe="grpo", teachers={"a": "nowhere:last"})
