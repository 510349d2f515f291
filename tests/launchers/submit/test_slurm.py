"""Runs on the real Slurm of slurm/test-cluster. Its GPUs are scheduled but fake, so the workers use CPUs."""

import json
import os
import re
import shlex
import signal
import subprocess

import pytest

from tests.recipes.test_teachers import plain_gkd, rows_for, two_teachers
from tests.rewards.test_judge import assert_judged_by, judged
from tests.support import parity, tiny
from tests.support.cluster import assert_queue_empties, slurm
from tests.support.commands import HETSUITE, alive, has_stepped, hetsuite, start, until, workers_of
from tests.support.harness import ROOT, read_lines, train, write_config
from tests.support.hub import serve_hub

pytestmark = [pytest.mark.slurm, pytest.mark.slow, pytest.mark.xdist_group("slurm"), pytest.mark.usefixtures("cluster")]

SLURM_CONF = ["SchedulerParameters=bf_interval=1,sched_interval=1,batch_sched_delay=0,disable_hetjob_steps"]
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


def test_a_packed_job_is_frozen_runs_offline_and_keeps_its_secrets(tmp_path, tiny_model, local_completions):
    secrets = {"JUDGE": "plain-s3cret", "JUDGE_URL": "https://me:s3cret@judge.example"}
    (tmp_path / "site.yaml").write_text(f"device: cpu\nslurm: {{pack: true, partition: infer, env: {secrets}}}")
    (tmp_path / "mine.py").write_text("import os\nfrom sibling import varied\nassert os.environ['JUDGE'][-1] == 't'")
    (tmp_path / "sibling.py").write_text((ROOT / "tests" / "support" / "reward.py").read_text())
    (tmp_path / "rows").mkdir()
    tiny.write_rows(tmp_path / "rows" / "train.jsonl", "grpo")
    settings = dict(recipe="grpo", reward_funcs=["mine.py:varied"], dataset="org/rows", rollout={"gpus": 1})
    config = write_config(tmp_path, "org/model", **settings)

    with serve_hub({"org/model": tiny_model(), "org/rows": tmp_path / "rows"}, tmp_path / "hub") as (hub, requests):
        slurm("scontrol", "update", "PartitionName=infer", "State=DOWN")
        try:
            done = hetsuite("submit", config, "--site", "site.yaml", cwd=tmp_path, env=os.environ | hub)
            assert done.returncode == 0 and any("safetensors" in path for path in requests), done.stderr
            requests.clear()
            for name in ("config.yaml", "site.yaml", "mine.py", "sibling.py", "random.py"):
                (tmp_path / name).write_text("raise SystemExit('edited while the job was queued')")
        finally:
            slurm("scontrol", "update", "PartitionName=infer", "State=UP")
        until(lambda: not slurm("squeue", "--noheader"), 250, pause=0.5)
        assert not requests

    record = slurm("scontrol", "--details", "show", "job", job := done.stdout.strip())
    assert "JobState=COMPLETED" in record, (tmp_path / "run" / "logs" / f"slurm-{job}.log").read_text()
    assert "HetJobId" not in record and "NumNodes=1 " in record and "gpu:a100:2" in record
    assert read_lines(tmp_path / "run" / "completions.jsonl") == local_completions
    written = [path for path in (tmp_path / "run").rglob("*") if path.is_file() and not path.is_symlink()]
    assert {".sh", ".pkl", ".json", ".log"} <= {path.suffix for path in written}
    assert not [path for path in written if b"s3cret" in path.read_bytes()] and "s3cret" not in record


def test_run_in_a_shell_on_the_first_node(tmp_path, tiny_model, local_completions):
    config = write_config(tmp_path, tiny_model(), recipe="grpo", rollout={"gpus": 1}, slurm={"shell_on_node": True})
    done = hetsuite("shell", config, "--site", "test", "-c", shlex.join([HETSUITE, "run", str(config)]))
    assert done.returncode == 0, done.stdout + done.stderr
    assert json.loads((tmp_path / "run" / "status.json").read_text())["host"] == "n1"
    assert read_lines(tmp_path / "run" / "completions.jsonl") == local_completions
    assert_queue_empties()


@pytest.mark.parametrize(
    ("allocation", "placement"),
    [
        ("-p train -N1 -n2 --gpus-per-task=1", SMALL),
        pytest.param(
            "-p train -N1 --gres=gpu:1",
            SMALL | {"rollout": {"gpus": 1}, "colocate_groups": [["train", "rollout"]]},
            marks=pytest.mark.thorough,
        ),
    ],
    ids=["one-component", "colocated"],
)
def test_run_inside_salloc(tmp_path, tiny_model, local_completions, allocation, placement):
    config = write_config(tmp_path, tiny_model(), **RUN, **placement)
    done = hetsuite("run", config, before=["salloc", *allocation.split()])
    assert done.returncode == 0, done.stdout + done.stderr
    assert read_lines(tmp_path / "run" / "completions.jsonl") == local_completions


def test_pools_in_one_component_take_different_gpus(tmp_path, tiny_model):
    from launchers.start.srun import SrunLauncher
    from suite.common.errors import ConfigError
    from suite.config.load import load_config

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
    from launchers.slurm.cluster import job_components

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


def test_a_judge_has_a_component_of_its_own(tmp_path, tiny_model):
    other = tiny_model("qwen3", max_position_embeddings=1024)
    settings = judged(other, gpus=1, slurm={"partition": "infer"}) | {"device": "cpu"}
    done = hetsuite("submit", write_config(tmp_path, tiny_model(), **SMALL, **settings), "--wait")
    assert done.returncode == 0, done.stdout + done.stderr
    assert slurm("scontrol", "show", "job", done.stdout.split()[0]).count("JobState=COMPLETED") == 3
    assert_judged_by(other, read_lines(tmp_path / "run" / "completions.jsonl"))


@pytest.mark.thorough
def test_two_teachers_and_a_component_without_gpus_give_the_losses_of_a_plain_implementation(tmp_path, tiny_model):
    apart = {"gpus": 1, "slurm": {"partition": "infer"}}
    teachers, rows = two_teachers(tiny_model, math=apart, code=apart), rows_for(tmp_path, "gkd")
    settings = dict(recipe="gkd", lmbda=0, teachers=teachers, dataset=rows, device="cpu", train=SMALL["train"])
    local = train(tmp_path / "local", tiny_model(), **settings)
    parity.assert_matches(local, plain_gkd)
    own_cpus = {"plugin_cpus": 2, "plugin_partition": "train"}
    done = hetsuite("submit", write_config(tmp_path, tiny_model(), slurm=own_cpus, **settings), "--wait")
    assert done.returncode == 0, done.stdout + done.stderr
    job = slurm("scontrol", "show", "job", done.stdout.split()[0])
    assert job.count("JobState=COMPLETED") == 4 and "gpu" not in job.split("\n\n")[0].replace(str(tmp_path), "")
    losses = [row["loss"] for row in read_lines(tmp_path / "run" / "logging.jsonl") if "loss" in row]
    assert losses == pytest.approx(local.column("loss"), abs=1e-6)


@pytest.mark.thorough
def test_auto_never_falls_back_to_the_cpu(tmp_path, tiny_model):
    done = hetsuite("submit", write_config(tmp_path, tiny_model()), "--wait")
    assert done.returncode == 2
    assert "sees 0 GPUs" in done.stdout and "device: cpu" in done.stdout


def test_an_impossible_request_is_refused(tmp_path, tiny_model):
    done = hetsuite("submit", write_config(tmp_path, tiny_model(), slurm={"partition": "nowhere"}))
    assert done.returncode == 2
    assert "there is no partition nowhere" in done.stderr and "Traceback" not in done.stderr


@pytest.mark.parametrize(
    "ending", ["ctrl-c", *(pytest.param(each, marks=pytest.mark.thorough) for each in ("worker killed", "scancel"))]
)
def test_the_job_ends_whole(tmp_path, tiny_model, ending):
    placement = (
        SMALL | {"rollout": {"gpus": 2, "slurm": {"partition": "infer"}}} if ending == "worker killed" else SMALL
    )
    config = write_config(tmp_path, tiny_model(), train_iters=10_000, max_restarts=0, **RUN, **placement)
    waiting = start("submit", config, "--wait")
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
    try:
        output = waiting.communicate(timeout=120)[0]
    finally:
        waiting.kill()
    assert waiting.returncode == (130 if ending == "ctrl-c" else 1), output
    assert ending != "worker killed" or "rollout rank 1 (node n" in output
    assert_queue_empties()
    until(lambda: not alive(workers.values()), 60)
