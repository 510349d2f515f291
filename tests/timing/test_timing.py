"""The plan's times. tests/memory/test_meta_run.py compares its passes with the counts of tools/cost."""

from pathlib import Path

import pytest

import hetsuite as api
from launchers.submit.plan import describe
from suite.timing.step import step_seconds
from tests.support import real_size

SFT = "model: Qwen/Qwen3-8B\ndataset: org/rows\nmax_length: 4096\nglobal_batch_size: 256\nslurm: {gpu_type: h100}\n"
GRPO = SFT.replace("4096", "512").replace("256", "1024") + (
    "recipe: grpo\nreward_funcs: [accuracy]\nmax_completion_length: 4096\nuse_vllm: true\n"
    "train: {gpus: 16, tensor_model_parallel_size: 4, sequence_parallel: true}\nrollout: {gpus: 8}\n"
)
SPLIT = SFT + "gpus: 8\ntensor_model_parallel_size: 4\nsequence_parallel: true\n"


@pytest.fixture
def plan(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    real_size.write_models(tmp_path)

    def plan(text, *overrides):
        Path("run.yaml").write_text(text)
        return api.plan("run.yaml", *overrides)

    return plan


@pytest.fixture
def phases(plan):
    return lambda pool, *given: plan(*given)["time_estimate"]["pools"][pool]["phase_seconds"]


def test_sampling_is_near_a_hand_calculation(phases):
    """Each of 8 replicas decodes 128 completions, of up to 4096 tokens after 256, reading at 2.6 TB/s."""
    weights = 4096 * 2 * 7.57e9  # without the table
    cache = 128 * 144 * 1024 * sum((1 - position / 4096) * (256 + position) for position in range(4096))
    least = (weights + cache) / 2.6e12
    found = phases("rollout", GRPO)
    assert least < found["generate"] < 1.2 * least
    assert found["publish"] == pytest.approx(2 * 8.19e9 / 3e9, rel=0.01)


def test_training_is_near_the_arithmetic_at_a_usual_utilisation(phases):
    tokens = 256 * 2048
    utilisation = 6 * 7.57e9 * tokens / phases("train", SPLIT)["train"] / (8 * 989e12)
    assert 0.35 < utilisation < 0.55


@pytest.mark.parametrize(
    ("pool", "phase", "text", "slower"),
    [
        ("rollout", "generate", GRPO, "max_cache_tokens=50000"),
        ("rollout", "generate", GRPO, "vllm_max_num_seqs=16"),
        ("rollout", "generate", GRPO, "rollout.slurm.gpu_type=l40s"),
        ("train", "train", SPLIT, "recompute_granularity=full"),
        ("train", "train", SPLIT, "micro_batch_size=1 max_length=256"),
        ("train", "train", SPLIT, "slurm.gpu_type=a100_80gb"),
        ("train", "update", SPLIT, "optimizer_cpu_offload=true"),
    ],
)
def test_what_is_known_to_be_slower_is_estimated_so(phases, pool, phase, text, slower):
    first, *common = slower.split()
    assert phases(pool, text, first, *common)[phase] > 1.2 * phases(pool, text, *common)[phase]


def test_pools_work_in_turn_or_as_many_at_once_as_the_lag_allows():
    assert [step_seconds([30, 20, 20], ahead) for ahead in range(4)] == [70, 35, 30, 30]


@pytest.mark.parametrize(
    ("overrides", "expected"),
    [
        ([], ["train.gpus=8", "rollout.gpus=16", "rollout.max_lag=1"]),
        (
            ["train.nnodes=2", "max_lag=1", "use_vllm=true", "vllm_tensor_parallel_size=2"],
            ["train.gpus=8", "train.nnodes=1", "rollout.gpus=16"],
        ),
        (["rollout.slurm.gpu_type=h200"], ["rollout.max_lag=1"]),  # GPUs of two kinds are not traded
        (["rollout.slurm.gpu_type=h200", "steps_per_generation=2"], ["rollout.max_lag=3"]),
    ],
)
def test_the_suggestion_is_valid_and_as_fast_as_it_says(plan, overrides, expected):
    before = plan(GRPO, *overrides)
    times = before["time_estimate"]
    assert times["suggestion"] == expected and " ".join(expected) in describe(before)
    after = plan(GRPO, *overrides, *expected)
    assert after["time_estimate"]["step_seconds"] == times["suggested_step_seconds"] < times["step_seconds"] / 1.1
    assert not after["time_estimate"]["suggestion"]
    assert not any(pool["memory"]["warning"] for pool in after["pools"])


def test_a_budget_that_leaves_the_gpu_waiting_for_the_host_is_raised(plan):
    (suggestion,) = plan(SPLIT, "max_length=512", "max_tokens_per_microbatch=512")["time_estimate"]["suggestion"]
    assert int(suggestion.removeprefix("train.max_tokens_per_microbatch=")) >= 4096


def test_the_layout_that_is_suggested_is_the_fastest_of_those_that_fit(plan):
    text = SFT + "gpus: 8\n"
    chosen = plan(text, *plan(text)["pools"][0]["memory"]["suggestion"])["time_estimate"]["step_seconds"]
    others = [f"tensor_model_parallel_size={size} sequence_parallel=true" for size in (2, 4, 8)]
    others += [f"pipeline_model_parallel_size={size}" for size in (2, 4, 8)] + ["recompute_granularity=full"]
    plans = [plan(text, *other.split()) for other in others]
    fitting = [each["time_estimate"]["step_seconds"] for each in plans if not each["pools"][0]["memory"]["warning"]]
    assert len(fitting) > 2 and chosen <= min(fitting)


def test_the_times_are_labelled_and_name_the_gpu_that_they_assume(plan):
    text = describe(plan(SPLIT, "slurm.gpu_type=mine"))
    assert "Estimated times" in text and "train pool, on h100: train " in text
    on_cpus = plan(SPLIT, "device=cpu")
    assert on_cpus["time_estimate"] is None and "Estimated times" not in describe(on_cpus)
