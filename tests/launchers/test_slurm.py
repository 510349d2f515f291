"""Runs on the real Slurm of slurm/test-cluster. Its GPUs are scheduled but fake, so the workers use CPUs."""

import os
import re
import signal
import subprocess

import pytest

from tests.support.cluster import assert_queue_empties, slurm
from tests.support.commands import alive, has_stepped, hetsuite, start, until, workers_of
from tests.support.harness import read_lines, train, write_config

pytestmark = [pytest.mark.slurm, pytest.mark.slow, pytest.mark.xdist_group("slurm"), pytest.mark.usefixtures("cluster")]

RUN = dict(recipe="grpo", device="cpu", reward_workers=None)
APART = dict(
    slurm={"time": "12:00:00"},
    train={"gpus": 2, "nnodes": 2, "slurm": {"partition": "train", "gpu_type": "h100", "cpus_per_gpu": 3, "mem": "3G"}},
    rollout={"gpus": 2, "slurm": {"partition": "infer", "gpu_type": "a100", "cpus_per_gpu": 1, "mem": "2G"}},
)
SMALL = dict(train={"gpus": 1, "slurm": {"partition": "train"}}, rollout={"gpus": 1, "slurm": {"partition": "infer"}})


@pytest.fixture(scope="module")
def local_completions(tmp_path_factory, tiny_model):
    return train(tmp_path_factory.mktemp("local"), tiny_model(), recipe="grpo").completions


def test_submit_runs_a_heterogeneous_job(tmp_path, tiny_model, local_completions):
    folder = tmp_path / "it's a $HOME; folder"
    stale = dict(SLURM_ARRAY_JOB_ID="7", SLURM_ARRAY_TASK_ID="1", SLURM_JOB_ID="7", SBATCH_PARTITION="urgent")
    done = hetsuite("submit", write_config(folder, tiny_model(), **RUN, **APART), "--wait", env=os.environ | stale)
    assert done.returncode == 0, done.stdout + done.stderr
    assert "step 2/2" in done.stdout

    first, second = slurm("scontrol", "--details", "show", "job", done.stdout.split()[0]).split("\nJobId=")
    for text in (
        "Partition=train",
        "TimeLimit=12:00:00",
        "NodeList=n[1-2]",
        "NumCPUs=10 ",
        "MinMemoryNode=3G",
        "gpu:h100:1",
    ):
        assert text in first  # three CPUs for the worker and two for the controller
    for text in ("Partition=infer", "TimeLimit=12:00:00", "NumCPUs=2 ", "MinMemoryNode=2G", "gpu:a100:2"):
        assert text in second
    assert "JobState=COMPLETED" in first
    assert read_lines(folder / "run" / "completions.jsonl") == local_completions
    assert_queue_empties()


@pytest.mark.parametrize(
    ("allocation", "placement"),
    [
        ("-p train -N1 --gres=gpu:1 : -p infer -N1 --gres=gpu:1", SMALL),
        ("-p train -N1 -n2 --gpus-per-task=1", SMALL),
        ("-p train -N1 --gres=gpu:1", SMALL | {"rollout": {"gpus": 1}, "colocate_groups": [["train", "rollout"]]}),
    ],
    ids=["two-components", "one-component", "colocated"],
)
def test_run_inside_salloc(tmp_path, tiny_model, local_completions, allocation, placement):
    config = write_config(tmp_path, tiny_model(), **RUN, **placement)
    done = hetsuite("run", config, before=["salloc", *allocation.split()])
    assert done.returncode == 0, done.stdout + done.stderr
    assert read_lines(tmp_path / "run" / "completions.jsonl") == local_completions


def test_pools_in_one_component_take_different_gpus(tmp_path, tiny_model):
    from launchers.srun import SrunLauncher
    from suite.config.load import load_config
    from suite.errors import ConfigError

    granted = subprocess.run(
        ["salloc", "--no-shell", "-N2", "--gres=gpu:3", "--ntasks-per-node=3"], capture_output=True, text=True
    )
    job = re.search(r"allocation (\d+)", granted.stderr)[1]
    try:
        path = write_config(tmp_path, tiny_model(), recipe="grpo", train={"gpus": 4}, rollout={"gpus": 2})
        config = load_config(path)
        launcher = SrunLauncher(config, job)
        assert [launcher.first_gpu(pool, node) for pool in config.pools for node in ("n1", "n2")] == [0, 0, 2, 2]
        with pytest.raises(ConfigError, match="rollout pool needs 3 GPUs.* 1 on n1, 1 on n2"):
            SrunLauncher(load_config(path, ["rollout.gpus=3"]), job)
    finally:
        slurm("scancel", job)


def test_each_task_of_an_array_finds_its_own_node(tmp_path):
    from launchers.cluster import job_components

    script = ["--wrap", "sleep 100", "--output", tmp_path / "log"]
    array = slurm("sbatch", "--parsable", "--array=0-1", "--gres=gpu:4", *script).strip()
    try:
        until(lambda: len(slurm("squeue", "--noheader", "--states=RUNNING").splitlines()) == 2)
        nodes = dict(line.split() for line in slurm("squeue", "--noheader", "--format=%A %N").splitlines())
        assert array in nodes and {job: job_components(job)[0][0].name for job in nodes} == nodes
    finally:
        slurm("scancel", array)


def test_three_components_distil(tmp_path, tiny_model):
    teacher = {"model": tiny_model("qwen3", seed=1), "gpus": 1, "slurm": {"partition": "infer"}}
    settings = dict(recipe="gkd", device="cpu", lmbda=1, train_iters=4, split_dataset_ratio=0.25, teacher=teacher)
    done = hetsuite("submit", write_config(tmp_path, tiny_model(), **SMALL, **settings), "--wait")
    assert done.returncode == 0, done.stdout + done.stderr
    assert slurm("scontrol", "show", "job", done.stdout.split()[0]).count("JobState=COMPLETED") == 3
    first, last = (
        row["eval_divergence"] for row in read_lines(tmp_path / "run" / "logging.jsonl") if "eval_time" in row
    )
    assert last < first


def test_auto_never_falls_back_to_the_cpu(tmp_path, tiny_model):
    done = hetsuite("submit", write_config(tmp_path, tiny_model()), "--wait")
    assert done.returncode == 2
    assert "sees 0 GPUs" in done.stdout and "device: cpu" in done.stdout


def test_an_impossible_request_is_refused(tmp_path, tiny_model):
    done = hetsuite("submit", write_config(tmp_path, tiny_model(), slurm={"partition": "nowhere"}))
    assert done.returncode == 2
    assert "invalid partition" in done.stderr and "Traceback" not in done.stderr


@pytest.mark.parametrize("ending", ["worker killed", "ctrl-c", "scancel"])
def test_the_job_ends_whole(tmp_path, tiny_model, ending):
    placement = (
        SMALL | {"rollout": {"gpus": 2, "slurm": {"partition": "infer"}}} if ending == "worker killed" else SMALL
    )
    waiting = start("submit", write_config(tmp_path, tiny_model(), train_iters=10_000, **RUN, **placement), "--wait")
    job = waiting.stdout.readline().strip()
    until(lambda: has_stepped(tmp_path / "run"))
    workers = workers_of(tmp_path / "run")
    if ending == "worker killed":
        assert workers["rollout", 1].environ()["CUDA_VISIBLE_DEVICES"] == "0,1"  # it sees its node's GPUs
        workers["rollout", 1].kill()
    elif ending == "ctrl-c":
        waiting.send_signal(signal.SIGINT)
    else:
        slurm("scancel", job)
    output = waiting.communicate(timeout=30)[0]
    assert waiting.returncode == (130 if ending == "ctrl-c" else 1), output
    assert ending != "worker killed" or "rollout rank 1 (node n" in output
    assert_queue_empties()
    until(lambda: not alive(workers.values()), 15)
