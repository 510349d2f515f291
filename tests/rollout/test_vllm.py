"""What is vLLM's alone. test_samplers.py has what it shares with the built-in sampler."""

import importlib.util
import os

import numpy as np
import pytest

from suite.common.errors import ConfigError
from suite.config.vllm import vllm_notices
from suite.controller.preflight import load_checked
from tests.support.cluster import assert_queue_empties, slurm
from tests.support.commands import hetsuite
from tests.support.harness import read_lines, train, write_config
from tests.support.vllm_env import VARIABLES, vllm_python

CAPITALS = (
    "def capitals(completion_ids, **_):\n    return [sum(51 <= i < 65 for i in ids) / 10 for ids in completion_ids]\n"
)
without_vllm = pytest.mark.skipif(bool(importlib.util.find_spec("vllm")), reason="this environment has vLLM")


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        (dict(vllm_tensor_parallel_size=2), "does not divide the 1 `gpus` that sample. Valid sizes here: 1."),
        (dict(vllm_tensor_parallel_size=3, rollout={"gpus": 6}), "8 attention heads. Valid sizes here: 1, 2."),
        (dict(vllm_tensor_parallel_size=4, rollout={"gpus": 4, "nnodes": 2}), "does not fit the 2 GPUs of a node"),
        (dict(vllm_max_model_len=257), "beyond the model's 256"),
        (dict(vllm_enable_expert_parallel=True), "needs a mixture-of-experts model"),
        (dict(temperature=0.001), "between 0.01 and 2"),
        (dict(tuner_type="lora", lora_rank=1024), "up to rank 512"),
        (dict(vllm_engine_kwargs={"load_format": "auto"}), "its own value of `load_format`"),
        (dict(vllm_engine_kwargs='{"enforce_eager": true}'), "Set `vllm_enforce_eager`"),
        (dict(vllm_engine_kwargs="{"), "vllm_engine_kwargs"),
    ],
    ids=lambda value: "-".join(value) if isinstance(value, dict) else "",
)
def test_what_vllm_would_refuse_is_refused_before_a_job_queues(tmp_path, tiny_model, settings, message):
    with pytest.raises(ConfigError) as refusal:
        load_checked(write_config(tmp_path, tiny_model(), recipe="grpo", use_vllm=True, **settings), ())
    assert message in str(refusal.value)


def test_models_that_vllm_would_compute_differently_are_refused(tmp_path, tiny_model):
    for model in (tiny_model("qwen2", hidden_size=64), tiny_model("qwen2", use_sliding_window=False)):
        with pytest.raises(ConfigError, match="vLLM would not compute this model as the trainer does"):
            load_checked(write_config(tmp_path, model, recipe="grpo", use_vllm=True), ())


def test_keys_become_engine_arguments_and_limits_are_announced(tmp_path, tiny_model):
    keys = dict(use_vllm=True, vllm_max_model_len=10, vllm_engine_kwargs='{"block_size": 32}')
    config, _ = load_checked(write_config(tmp_path, tiny_model("mixtral"), recipe="grpo", **keys), ())
    assert config.vllm.engine_arguments().items() >= {"max_model_len": 10, "block_size": 32}.items()
    assert "counts the prompt too" in "\n".join(vllm_notices(config))


@without_vllm
def test_a_pool_without_vllm_says_how_to_get_it(tmp_path, tiny_model):
    with pytest.raises(ConfigError, match=r"cannot import vLLM.*hetsuite\[vllm\].*rollout.slurm.python"):
        train(tmp_path, tiny_model(), recipe="grpo", use_vllm=True)


@pytest.mark.slow
@pytest.mark.vllm
@pytest.mark.slurm
@pytest.mark.xdist_group("slurm")
def test_grpo_learns_with_vllm_in_a_component_and_an_environment_of_its_own(tmp_path, tiny_model, cluster):
    (tmp_path / "reward.py").write_text(CAPITALS)
    path = write_config(
        tmp_path,
        tiny_model("mistral", head_dim=32, num_hidden_layers=2),
        recipe="grpo",
        device="cpu",
        use_vllm=True,
        reward_funcs=[f"{tmp_path}/reward.py:capitals"],
        train_iters=12,
        beta=0,
        max_cache_tokens=4096,
        train={"gpus": 1, "slurm": {"partition": "train"}},
        rollout={"gpus": 1, "slurm": {"partition": "infer", "python": vllm_python()}},
    )
    done = hetsuite("submit", path, "--wait", env=os.environ | VARIABLES)
    assert done.returncode == 0, done.stdout + done.stderr
    assert slurm("scontrol", "show", "job", done.stdout.split()[0]).count("JobState=COMPLETED") == 2
    rows = [row for row in read_lines(tmp_path / "run" / "logging.jsonl") if "reward" in row]
    rewards = [row["reward"] for row in rows]
    assert np.mean(rewards[-3:]) > np.mean(rewards[:3]) + 0.3, rewards
    assert max(row["logprob_gap"] for row in rows) < 1e-4
    assert "V1 LLM engine" in (tmp_path / "run" / "logs" / "rollout-0.log").read_text()
    assert_queue_empties()
