"""What real runs record about themselves."""

import gzip
import json
import re

import numpy as np
import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode
from transformers import AutoModelForCausalLM

from suite.batch.groups import Branch, Group
from suite.batch.microbatch import lay_out
from suite.device.flops import attended, pass_flops, peak_flops
from suite.models.families import read_architecture
from suite.telemetry.display import Display
from suite.telemetry.usage_record import read_usage
from tests.support import harness, slow_worker
from tests.support.harness import read_lines, train
from tests.support.simulation import page_text

SLOW_REWARD = "tests.support.slow_worker:slow_reward"
GRPO = dict(recipe="grpo", train_iters=3, max_completion_length=4, tensors=False, report=True, telemetry_seconds=0.2)
GRPO["max_tokens_per_microbatch"] = 4096  # so that the real work is short, even on a busy machine


def phases_add_up(trace):
    for row in trace.rows:
        total = sum(row[key] for key in row if key.startswith("time/"))
        assert total == pytest.approx(row["step_time"], rel=0.02), row


@pytest.mark.slow
def test_a_slow_reward_is_blamed(tmp_path, tiny_model):
    paged = dict(offload_model=True, offload_optimizer=True, sleep_level=1)
    trace = train(tmp_path, tiny_model(), reward_funcs=[SLOW_REWARD], profile_steps=[2], **GRPO | paged)
    run, row = tmp_path / "run", trace.rows[-1]
    assert "The slowest phase is reward" in (text := page_text(run)) and "the controller's part of reward" in text
    phases_add_up(trace)
    assert {key[5:] for key in row if "time/" in key} >= {"generate", "reward", "reference", "train", "publish", "page"}
    assert row["time/reward"] >= slow_worker.SECONDS and row["paged_bytes"] > 0
    assert row["published_bytes"] == 4 * read_architecture(tiny_model()).parameters
    assert read_usage(run).pools["train+rollout"].seconds["save"] > 0
    assert (run / "images" / "reward.png").read_bytes().startswith(b"\x89PNG")
    assert " ".join(trace.completions[-16]["prompt"][-1]["content"].split()) in text

    seen = {(row["role"], row["phase"]) for row in read_lines(run / "telemetry.jsonl") if "host_cpu" in row}
    assert {("controller", "reward"), ("train+rollout", "wait")} <= seen

    (profile,) = (run / "profiles").iterdir()
    names = {event["name"] for event in json.loads(gzip.decompress(profile.read_bytes()))["traceEvents"]}
    assert profile.name == "step-2-train-0.json.gz" and {"generate", "train", "aten::mm"} <= names


@pytest.fixture
def slow_down(monkeypatch):
    monkeypatch.setattr(harness, "_forked", slow_worker.forked)
    monkeypatch.setattr("suite.telemetry.report._draw", lambda *_: {})
    return lambda worker: monkeypatch.setenv("SLOW_WORKER", worker)


@pytest.mark.slow
def test_a_slow_reward_is_blamed_when_it_runs_beside_training(tmp_path, tiny_model, slow_down):
    slow_down("none")
    settings = dict(reward_funcs=[SLOW_REWARD], rollout={"gpus": 1}, max_lag=1, beta=0)
    trace = train(tmp_path, tiny_model(), **GRPO | settings)
    assert "The slowest phase is reward" in page_text(tmp_path / "run")
    assert trace.rows[0]["time/wait"] > slow_worker.SECONDS <= trace.rows[0]["background/reward"]
    phases_add_up(trace)


@pytest.mark.slow
def test_a_slow_trainer_is_named_though_its_peer_waits_as_long(tmp_path, tiny_model, slow_down):
    slow_down("train 1")
    train(tmp_path, tiny_model(), train={"gpus": 2}, train_iters=3, tensors=False, report=True)
    assert re.findall(r"train rank (\d) on \S+ is slow", page_text(tmp_path / "run")) == ["1"]
    assert read_usage(tmp_path / "run").steps.flops > 0


@pytest.mark.slow
def test_a_slow_sampler_is_blamed_and_named(tmp_path, tiny_model, slow_down):
    slow_down("rollout 1")
    trace = train(tmp_path, tiny_model(), rollout={"gpus": 2}, **GRPO)
    text = page_text(tmp_path / "run")
    assert "The slowest phase is generate" in text and "It mostly waits for the rollout pool to generate." in text
    assert f"rollout rank 1 on {read_usage(tmp_path / 'run').ranks['rollout'][1].node} is slow" in text
    phases_add_up(trace)


@pytest.mark.parametrize("family", ["qwen3", "mixtral"])
def test_flops_match_torchs_count_of_the_transformers_model(tiny_model, family):
    options = dict(attn_implementation="eager", experts_implementation="eager")
    model, shape = (
        AutoModelForCausalLM.from_pretrained(tiny_model(family), **options),
        read_architecture(tiny_model(family)),
    )
    with FlopCounterMode(display=False) as counter:
        model(torch.arange(12)[None]).logits.sum().backward()
    batch = lay_out([Group(np.zeros(0), [Branch(np.arange(13), np.arange(13) > 0)])])
    masked = sum(12 * 12 - attended(batch, window) for window in shape.windows)  # which eager attention computes too
    expected = counter.get_total_flops() - 12 * shape.heads * shape.head_dim * masked
    assert pass_flops(shape, batch, vocabulary=True, backward=True, lora=False) == pytest.approx(expected, rel=1e-3)


@pytest.mark.parametrize("window", [None, 2, 5])
def test_attention_counts_a_shared_prefix_once(window):
    paths = [("p0", "p1", "p2", "a0"), ("p0", "p1", "p2", "b0", "b1", "b2")]
    seen = {(path[i], key) for path in paths for i in range(len(path)) for key in path[: i + 1][-(window or 99) :]}
    group = Group(np.zeros(3), [Branch(np.zeros(n), np.ones(n, bool)) for n in (1, 3)])
    assert attended(lay_out([group], "last", multiple=4), window) == len(seen)


def test_the_peak_is_known_only_for_whole_listed_gpus():
    names = ["H100 80GB HBM3", "H100 PCIe", "A100-SXM4-80GB", "A10", "L40S", "A100-SXM4-40GB MIG 3g.20gb", "RTX A1000"]
    assert [peak_flops(f"NVIDIA {name}") for name in names] == [989e12, 756e12, 312e12, 125e12, 362e12, None, None]


def test_batch_logs_get_plain_lines(tmp_path, capsys, monkeypatch):
    monkeypatch.setenv("FORCE_COLOR", "1")
    monkeypatch.setenv("HF_TOKEN", "a-token-of-some-length")
    with Display(tmp_path / "log") as display:
        for _ in range(2):
            display.begin_steps(0, 3)
            display.step({"step": 1, "loss": 0.5, "step_time": 2, "time/generate": 1.5, "time/train": 0.5}, True)
            display.end_steps()
        display.say("\x1b[2J\r[red]a-token-of-some-length")
    line = "step 1/3  loss 0.5  2.0 s (generate 75%, train 25%)  0:00:04 left"
    expected = [line, line, "\\x1b[2J\\r[red]<hidden>"]
    assert capsys.readouterr().out.splitlines() == expected and not display._bar.tasks
    assert [line[20:] for line in (tmp_path / "log").read_text().splitlines()] == expected
