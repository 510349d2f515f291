"""A queued GRPO run meets everything that a cluster does to jobs, and ends as an unbroken run does."""

import re
import signal
import time

import psutil
import pytest

import hetsuite
from launchers.cli import remote
from launchers.slurm.job_state import job_state
from launchers.submit.allocation import JobControl
from tests.support import commands
from tests.support.chaos import Chaos, finish, outcome
from tests.support.cluster import assert_queue_empties, private_cluster, slurm
from tests.support.commands import until
from tests.support.harness import launch, write_config

pytestmark = [pytest.mark.slurm, pytest.mark.slow, pytest.mark.timeout(900)]

REWARD = """
import json, pathlib, time
def varied(completion_ids, **_):
    folder = pathlib.Path({folder!r})
    log = folder / "run" / "logging.jsonl"
    done = max((json.loads(line)["step"] for line in log.open()), default=0) if log.exists() else 0
    while (folder / f"hold-{{done}}").exists():
        (folder / f"held-{{done}}").touch()
        time.sleep(0.05)
    return [sum(ids) % 7 / 7 for ids in completion_ids]
"""
SETTINGS = dict(
    recipe="grpo", device="cpu", train_iters=14, save_steps=2, lr_decay_style="cosine", dataset_shuffle=True
)
POOLS = dict(train={"gpus": 1, "slurm": {"partition": "train"}}, rollout={"gpus": 1, "slurm": {"partition": "infer"}})
TWO_SAMPLERS = POOLS["rollout"] | {"gpus": 2}


class Job:
    """Its reward waits after chosen steps, so that each event meets a known moment."""

    def __init__(self, folder, model, holds=(), **settings):
        self.folder, self.run = folder, folder / "run"
        (folder / "gate.py").write_text(REWARD.format(folder=str(folder)))
        for step in holds:
            (folder / f"hold-{step}").touch()
        self.path = write_config(
            folder, model, reward_funcs=[f"{folder}/gate.py:varied"], **SETTINGS | POOLS | settings
        )

    def submit(self):
        self.waiting = commands.start("submit", self.path, "--wait")
        self.id = self.waiting.stdout.readline().strip()
        assert self.id.isdigit(), self.id + self.waiting.stdout.read()

    def at(self, step):
        until(lambda: (self.folder / f"held-{step}").exists() or self.waiting.poll() is not None, 400)
        assert self.waiting.poll() is None, self.waiting.stdout.read()
        status = until(lambda: (found := hetsuite.status(self.run))["step"] == step and found["workers"] and found)
        self.status, self.workers = status, {each["pool"]: each for each in status["workers"]}

    def go(self, step):
        (self.folder / f"hold-{step}").unlink()

    def signal(self, pool, number):
        psutil.Process(self.workers[pool]["pid"]).send_signal(number)

    def lose_node_of(self, pool):
        slurm("scontrol", "update", f"NodeName={self.workers[pool]['host']}", "State=DOWN", "Reason=test")

    def end(self, status=0):
        output = self.waiting.communicate(timeout=400)[0]
        assert self.waiting.returncode == status, output
        assert_queue_empties()
        return output


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return Chaos(tmp_path_factory.mktemp("model")).model()


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory, model):
    job = Job(tmp_path_factory.mktemp("unbroken"), model)
    finish(launch(job.path), job.folder)
    return outcome(job.run)


def test_kills_a_frozen_worker_and_a_lost_node(tmp_path, model):
    """With two ranks in a step, the end of the one that is left must not pass for a preemption."""
    (tmp_path / "unbroken").mkdir()
    finish(launch((plain := Job(tmp_path / "unbroken", model, rollout=TWO_SAMPLERS)).path), plain.folder)
    job = Job(tmp_path, model, holds=(3, 5, 7, 9), max_restarts=3, stall_timeout=15, rollout=TWO_SAMPLERS)
    with private_cluster():
        job.submit()
        for step, pool, number in (
            (3, "train", signal.SIGKILL),
            (5, "rollout", signal.SIGKILL),
            (7, "rollout", signal.SIGSTOP),
        ):
            job.at(step)
            job.signal(pool, number)
            job.go(step)
        job.at(9)
        assert (job.status["restarts"], job.status["requeues"]) == (1, 0)  # a replica is lost alone
        job.lose_node_of("rollout")
        until(lambda: hetsuite.status(job.run)["state"] == "requeued")
        job.go(9)
        output = job.end()
        assert job_state(job.id).parts[0].restarts == 1
    assert "train rank 0 (node n" in output and "did not arrive" in output and "Resuming from" in output
    assert outcome(job.run) == outcome(plain.run)


def test_the_time_limit_preemption_and_the_controllers_node(tmp_path, model, unbroken):
    """The limit is never enforced here, so that a slow machine cannot fail the test."""
    job = Job(tmp_path, model, holds=(0, 6, 10), slurm={"time": "1:00", "signal_lead": 1})
    grace = "PartitionName=infer Nodes=n[3-4] PriorityTier=1 GraceTime=120"
    with private_cluster("OverTimeLimit=20", grace):
        job.submit()
        until(lambda: (state := job_state(job.id)).running and state.seconds_left < 15)
        (control := JobControl(job.id, True, None)).watch()
        assert control.deadline < time.monotonic() + 15
        job.go(0)
        until(lambda: job_state(job.id).parts[0].restarts, 300)
        for part in (0, 1):
            slurm("scontrol", "update", f"JobId={job.id}+{part}", "TimeLimit=60")
        job.at(6)
        assert job.status["requeues"] == 1 and (job.run / "checkpoint-1").exists()
        slurm(
            "sbatch",
            "-p",
            "urgent",
            "-w",
            job.workers["rollout"]["host"],
            "--exclusive",
            "-o",
            "/dev/null",
            "--wrap",
            "true",
        )
        until(lambda: hetsuite.status(job.run).get("stopping"))
        job.go(6)
        job.at(10)
        job.waiting.send_signal(signal.SIGSTOP)  # or it would mend the job at once
        job.lose_node_of("train")
        until(lambda: hetsuite.status(job.run).get("advice", "").endswith(f"scontrol requeue {job.id}"))
        job.waiting.send_signal(signal.SIGCONT)
        job.go(10)
        output = job.end()
    assert re.search("Saved step 1 and stopped, since (the time limit is near|it got SIGUSR2)", output)
    assert "Saved step 7 and stopped, since it got SIGTERM" in output
    assert outcome(job.run) == unbroken


@pytest.mark.thorough
def test_a_warning_and_a_lost_node_lead_to_successors_where_requeueing_is_forbidden(tmp_path, model, unbroken):
    job = Job(tmp_path, model, holds=(0, 4), slurm={"time": "10:00", "requeue": False})
    with private_cluster("KillWait=120"):
        job.submit()
        until(lambda: hetsuite.status(job.run)["state"] == "running")
        assert "in use by job" in commands.hetsuite("submit", job.path).stderr
        slurm("scancel", "--batch", "--signal=USR2", job.id)
        until(lambda: hetsuite.status(job.run).get("stopping"))
        job.go(0)
        job.at(4)
        assert job.status["earlier_jobs"] == [job.id] and job.status["job_id"] != job.id
        job.lose_node_of("rollout")
        until(lambda: hetsuite.status(job.run)["job_id"] != job.status["job_id"])
        job.go(4)
        output = job.end()
    assert output.count("Saved step 1 and stopped, since it got SIGUSR2") == 1 and "step 14/14" in output
    assert outcome(job.run) == unbroken


def test_a_queued_run_can_be_cancelled_and_doctor_crosses_the_components(tmp_path, model):
    job = Job(tmp_path, model)
    with private_cluster():
        slurm("scontrol", "update", "PartitionName=infer", "State=DOWN")
        job_id = hetsuite.submit(job.path)
        assert hetsuite.status(job.run).items() >= {"state": "queued", "job_id": job_id, "workers": []}.items()
        assert remote.cancel(job.run, save=True).startswith("cancelled") and job_state(job_id).ended
        slurm("scontrol", "update", "PartitionName=infer", "State=UP")
        allocation = "salloc -p train -N1 --gres=gpu:1 : -p infer -N1 --gres=gpu:1"
        done = commands.hetsuite("doctor", job.path, cwd=tmp_path, before=allocation.split())
    assert re.search(r"train: 1 x CPU on n[12].*\nrollout: 1 x CPU on n[34]", done.stdout), done.stderr
    assert float(re.search(r"train to rollout \(weights\): (\S+) GB/s", done.stdout)[1]) > 0
    assert done.returncode == 0 and not list(tmp_path.glob("hetsuite-doctor-*"))
