"""Runs that follow each other, and sweeps, on a cluster that hides its nodes."""

import json
import os
import shutil
import sys
from pathlib import Path

import pytest

from launchers.slurm.job_state import job_state
from tests.support.cluster import assert_queue_empties, slurm
from tests.support.commands import hetsuite, start, until
from tests.support.harness import read_lines, write_config

pytestmark = [pytest.mark.slurm, pytest.mark.slow, pytest.mark.xdist_group("chain"), pytest.mark.usefixtures("cluster")]

SLURM_CONF = ["PrivateData=nodes"]
VALIDATED = dict(device="cpu", split_dataset_ratio=0.25, save_steps=1)


def submit(*arguments):
    done = hetsuite("submit", *arguments)
    assert done.returncode == 0, done.stderr
    return done.stdout.strip()


def status(*runs):
    return json.loads(hetsuite("status", *runs, "--json").stdout)


def written_state(run):
    return json.loads((run / "status.json").read_text())["state"]


@pytest.fixture
def closed():
    """No job starts until the test opens the partition, by calling this."""
    slurm("scontrol", "update", "PartitionName=train", "State=DOWN")
    yield lambda: slurm("scontrol", "update", "PartitionName=train", "State=UP")
    slurm("scancel", "--user=nobody")
    slurm("scontrol", "update", "PartitionName=train", "State=UP")
    assert_queue_empties()


@pytest.mark.timeout(900)
@pytest.mark.parametrize(
    "requeue", [True, pytest.param(False, marks=pytest.mark.thorough)], ids=["requeue", "successor"]
)
def test_sft_dpo_and_grpo_are_submitted_at_once(tmp_path, tiny_model, closed, requeue):
    """By `greater_is_better` the earliest validated checkpoint is the best, which tells it from the last."""
    sft, dpo, grpo = runs = [tmp_path / name / "run" for name in ("sft", "dpo", "grpo")]
    first = VALIDATED | dict(train_iters=4, greater_is_better=True, slurm={"requeue": requeue})
    job = submit(write_config(sft.parent, tiny_model(), **first))
    submit(write_config(dpo.parent, f"{sft}:best", recipe="dpo", **VALIDATED), "--after", sft)
    pools = dict(device="cpu", ref_model=f"{sft}:last", rollout={"gpus": 1, "slurm": {"partition": "infer"}})
    submit(write_config(grpo.parent, f"{dpo}:best", recipe="grpo", reward_workers=None, **pools), "--after", dpo)
    assert [each["state"] for each in status(*runs)] == ["queued", "waiting", "waiting"]

    closed()
    until(lambda: written_state(sft) == "running")
    slurm("scancel", "--batch", "--signal=USR2", job)
    until(lambda: written_state(sft) != "running")
    assert written_state(sft) == "requeued"
    assert status(dpo)["state"] == "waiting"
    until(lambda: not slurm("squeue", "--noheader"), 800, pause=1)

    found = status(*runs)
    assert [each["state"] for each in found] == ["completed"] * 3, found
    assert (found[0]["requeues"], found[0]["earlier_jobs"]) == ((1, []) if requeue else (0, [job]))
    assert slurm("scontrol", "show", "job", found[2]["job_id"]).count("UserId=nobody(") == 2
    ends = [read_lines(run / "logging.jsonl")[-1] for run in runs]
    arguments = [json.loads((run / "args.json").read_text()) for run in runs]
    assert arguments[1]["model"] == ends[0]["best_model_checkpoint"] != ends[0]["last_model_checkpoint"]
    assert arguments[2]["model"] == ends[1]["best_model_checkpoint"]
    assert arguments[2]["ref_model"] == str(sft / "checkpoint-4")


def test_a_run_that_fails_cancels_those_behind_it_and_keeps_its_secrets(tmp_path, tiny_model, closed):
    first, second, third = runs = [tmp_path / name / "run" for name in "abc"]
    keys = ["plain-words-key", "0123456789abcdef" * 2]
    setup = [
        f"export OPENAI_KEY={keys[0]}",
        f"true wandb login {keys[1]}",
        ": unlike-any-key",
        "echo no licence; false",
    ]
    submit(write_config(first.parent, tiny_model(), device="cpu", slurm={"setup": setup}))
    pools = dict(recipe="grpo", device="cpu", rollout={"gpus": 1, "slurm": {"partition": "infer"}})
    submit(write_config(second.parent, f"{first}:last", **pools), "--after", first)
    submit(write_config(third.parent, tiny_model(), device="cpu"), "--after", second)
    closed()
    until(lambda: not slurm("squeue", "--noheader"), 300, pause=0.5)

    found = status(*runs)
    assert [each["state"] for each in found] == ["failed", "cancelled", "cancelled"]
    assert all("no licence" in each["message"] for each in found[:2]) and str(second) in found[2]["message"]
    assert not (second / "logs" / f"slurm-{found[1]['job_id']}.log").exists()  # it never held a node
    assert "has ended as failed" in hetsuite("submit", third.parent / "config.yaml", "--after", first).stderr

    def is_public(path):
        return all(each.stat().st_mode & 0o044 for each in (path, *path.parents) if each.is_relative_to(first))

    public = b"".join(path.read_bytes() for path in first.rglob("*") if path.is_file() and is_public(path))
    assert b"no licence" in public and not [key for key in (*keys, "unlike-any-key") if key.encode() in public]


def test_a_job_that_is_cancelled_while_it_starts_is_cancelled_for_slurm_too(tmp_path, tiny_model, monkeypatch):
    (spy := tmp_path / "bin" / "squeue").parent.mkdir()
    spy.write_text(f'#!/bin/sh\n[ "$SLURM_JOB_ID" ] || echo >> {tmp_path}/calls\nexec {shutil.which("squeue")} "$@"\n')
    spy.chmod(0o755)
    config = write_config(tmp_path, tiny_model(), device="cpu", slurm={"setup": f"touch {tmp_path}/starts; sleep 300"})
    waiting = start("submit", config, "--wait", before=["env", f"PATH={spy.parent}:{os.environ['PATH']}"])
    job = waiting.stdout.readline().strip()
    assert job.isdigit(), job + waiting.stdout.read()
    until((tmp_path / "starts").exists)
    minutes = 1 + int(slurm("squeue", "--noheader", "--format=%M").split(":")[0])
    assert len((tmp_path / "calls").read_text()) <= 1 + minutes  # of `--wait`

    assert hetsuite("cancel", tmp_path / "run").stdout.splitlines()[1].startswith("cancelled")
    waiting.communicate(timeout=200)
    assert (waiting.returncode, job_state(job).state) == (1, "CANCELLED")


@pytest.mark.parametrize(
    "gpus",
    [
        "--gpus-per-node=h100:2 --cpus-per-gpu=2",
        "--gpus=4 --ntasks=2 -c 4",
        "--gpus-per-task=1 -n 4 -m cyclic -c 2",
    ],
)
def test_what_a_job_holds_is_known_without_its_nodes(gpus):
    code = "import os; from launchers.slurm.cluster import *; print(job_components(os.environ['SLURM_JOB_ID']))"
    found = slurm("salloc", "--nodes=2", *gpus.split(), sys.executable, "-c", code)
    assert found.strip() == "[[Node(name='n1', cpus=4, gpus=2), Node(name='n2', cpus=4, gpus=2)]]"


def test_a_sweep_queues_all_of_its_runs_or_none(tmp_path, tiny_model, closed):
    config, sweep = write_config(tmp_path, tiny_model(), device="cpu"), tmp_path / "run"
    refused = hetsuite("submit", config, "--sweep", "lr=1e-3,fast")
    assert refused.returncode == 2 and "That is with lr=fast" in refused.stderr and not slurm("squeue", "--noheader")

    jobs = submit(config, "--sweep", "lr=1e-3,1e-2", "--sweep", "seed=1,2").split()
    header, *rows = (line.split() for line in hetsuite("status", sweep).stdout.splitlines())
    assert header == ["run", "state", "step", "job", "seed", "lr"]
    assert rows[0] == ["lr=1e-2,seed=1", "queued", "0", jobs[2], "1", "0.01"] and len(rows) == len(set(jobs)) == 4
    assert {json.loads(path.read_text())["wandb_group"] for path in sweep.glob("*/args.json")} == {"run"}
    hetsuite("cancel", sweep)
    assert {each["state"] for each in status(sweep)} == {"cancelled"}


@pytest.mark.thorough
def test_a_sweep_runs_to_one_page(tmp_path, tiny_model):
    settings = dict(recipe="grpo", device="cpu", train_iters=16, eval_steps=4, split_dataset_ratio=0.25)
    sweep = "--sweep", "lr=1e-3,1e-2", "--sweep", "seed=1,2"
    submit(write_config(tmp_path, tiny_model(), **settings), *sweep, "--wait")
    assert [each["state"] for each in status(tmp_path / "run")] == ["completed"] * 4
    page = Path(hetsuite("report", tmp_path / "run").stdout.strip()).read_text()
    assert all(f"lr={lr},seed={seed}" in page for lr in ("1e-3", "1e-2") for seed in (1, 2)) and "eval_reward" in page
