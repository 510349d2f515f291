"""The main job, with a real model and real data, on the test cluster and on the branches that a GPU takes."""

import pytest

from tests.support import gpu_branches
from tests.support.cluster import assert_queue_empties, slurm
from tests.support.commands import hetsuite
from tests.support.harness import ROOT, SAMPLE_DATA, probed_python, read_lines, write_config

GSM8K = SAMPLE_DATA / "gsm8k" / "train.jsonl"
pytestmark = [pytest.mark.slurm, pytest.mark.slow, pytest.mark.thorough, pytest.mark.xdist_group("gsm8k")]


@pytest.mark.skipif(not GSM8K.exists(), reason="GSM8K is not beside the checkout")
def test_grpo_on_gsm8k_as_a_two_component_job_in_bfloat16(tmp_path, cluster):
    """No completion this short is right, so a second reward gives the steps a gradient."""
    python = probed_python(tmp_path, ["tests.support.gpu_branches"])
    config = write_config(
        tmp_path, "HuggingFaceTB/SmolLM2-135M-Instruct", recipe="grpo", dataset=f"{GSM8K}#6", torch_dtype="bfloat16",
        reward_funcs=["accuracy", f"{ROOT}/tests/support/reward.py:varied"], train_iters=3, lr=1e-5, beta=0,
        global_batch_size=8, max_completion_length=16, temperature=1.0, max_tokens_per_microbatch=1024,
        weight_bucket_mb=64, stall_timeout=400, slurm={"python": python}, rollout={"gpus": 1},
    )  # fmt: skip
    done = hetsuite("submit", config, "--site", "test", "--wait")
    assert done.returncode == 0, done.stdout + done.stderr
    print(done.stdout)

    job = slurm("scontrol", "show", "job", done.stdout.split()[0])
    assert all(text in job for text in ("HetJobOffset=0", "HetJobOffset=1", "Partition=train", "Partition=infer"))
    steps = [row for row in read_lines(tmp_path / "run" / "logging.jsonl") if "loss" in row]
    print("logprob_gap", [row["logprob_gap"] for row in steps])
    assert len(steps) == 3
    assert all(0 < row["logprob_gap"] < 0.05 and row["grad_norm"] > 0 for row in steps)

    sampler, trainer = sorted(gpu_branches.ran(tmp_path), key=lambda calls: "addmm.dtype_out" in calls)
    assert min(map(sampler.count, ("_flash_attention_forward", "bmm.dtype", "compiled swiglu"))) >= 3 * 30
    assert min(map(trainer.count, ("_flash_attention_backward", "compiled normalize_backward"))) >= 3 * 30
    assert_queue_empties()
