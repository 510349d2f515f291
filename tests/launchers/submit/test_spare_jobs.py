"""A queued run, and a second job that samples for it."""

import signal
import statistics

import msgspec
import psutil
import pytest

import hetsuite
from launchers.slurm.job_state import job_state
from suite.checkpoint.checkpoints import Checkpoints
from suite.checkpoint.run_folder import read_status
from suite.telemetry.usage_record import read_usage
from tests.support import commands, tiny
from tests.support.chaos import SMALL, logged_step
from tests.support.cluster import assert_queue_empties, private_cluster, slurm
from tests.support.commands import until
from tests.support.harness import probed_python, read_lines, write_config

pytestmark = [pytest.mark.slurm, pytest.mark.slow, pytest.mark.timeout(900)]
ROWS = 4000


class Run:
    def __init__(self, folder, model, **keys):
        self.folder = folder / "run"
        python = str(probed_python(folder, ["tests.support.slow_sampler"]))
        rows = folder / "rows.jsonl"
        rows.write_text("".join(f'{{"prompt": "{number}"}}\n' for number in range(ROWS)))
        self.path = write_config(
            folder, model, recipe="grpo", device="cpu", dataset=rows, train_iters=ROWS // 4, beta=0, lr=1e-5,
            max_lag=3, partial_rollouts=True, stall_timeout=15, max_completion_length=30, max_tokens_per_microbatch=999,
            train={"gpus": 1, "slurm": {"partition": "train"}},
            rollout={"gpus": 1, "slurm": {"partition": "train", "python": python} | keys},
        )  # fmt: skip

    def worker(self, pool, joined=False):
        workers = read_status(self.folder).get("workers", ())
        return next((each for each in workers if (each["pool"], "joined" in each) == (pool, joined)), None)

    def await_replicas(self, count, steps=2):
        """Until so many steps in a row had them."""
        first = logged_step(self.folder)

        def counts():
            assert read_status(self.folder)["state"] in ("queued", "running", "requeued"), read_status(self.folder)
            return [row["rollout_replicas"] for row in self.rows() if row["step"] > first][-steps:]

        until(lambda: counts() == [count] * steps, pause=0.3)

    def rows(self):
        path = self.folder / "logging.jsonl"
        lines = path.read_text().split("\n")[:-1] if path.exists() else []
        return list(map(msgspec.json.decode, lines))

    def finish(self):
        """Each prompt was trained once, and those that are missing are the checkpoint's to train next."""
        commands.hetsuite("cancel", self.folder)
        assert_queue_empties()
        prompts = [int(row["prompt"]) for row in read_lines(self.folder / "completions.jsonl")[::4]]
        progress = Checkpoints(self.folder).latest().progress
        assert sorted([*prompts, *progress.overtaken]) == list(range(len(prompts) + len(progress.overtaken)))


def test_a_job_joins_is_preempted_and_comes_back_while_replicas_are_killed_and_frozen(tmp_path):
    run = Run(tmp_path, tiny.save_model(tmp_path / "model", **SMALL))
    with private_cluster():
        assert commands.hetsuite("submit", run.path).returncode == 0
        run.await_replicas(1)
        trainer = run.worker("train")
        joined = commands.hetsuite("join", run.folder, "rollout.gpus=1", "rollout.slurm.partition=infer")
        assert joined.stdout.strip().isdigit(), joined.stderr
        run.await_replicas(2, steps=6)
        spare = run.worker("rollout", joined=True)
        assert spare["job_id"] == joined.stdout.strip()

        slurm("sbatch", "--partition=urgent", "--nodelist=n3,n4", "--exclusive", "--output=/dev/null", "--wrap=sleep 3")
        run.await_replicas(1)
        run.await_replicas(2)
        assert job_state(spare["job_id"]).restarts == 1

        psutil.Process(run.worker("rollout", joined=True)["pid"]).send_signal(signal.SIGSTOP)
        psutil.Process(run.worker("rollout")["pid"]).kill()
        until(lambda: (run.folder / "logs" / "controller.log").read_text().count("has joined") == 3)
        run.await_replicas(2)
        assert run.worker("train") == trainer and not hetsuite.status(run.folder).get("restarts")
        run.finish()
    usage = read_usage(run.folder)
    assert usage.pools["joined"].seconds["generate"] > 0 < usage.pools["joined"].held < usage.pools["rollout"].held
    assert "has left" in (page := (run.folder / "report.html").read_text()) and "is back" in page
    seconds = {
        count: [row["step_time"] for row in run.rows() if row.get("rollout_replicas") == count] for count in (1, 2)
    }
    print({count: round(statistics.median(times), 3) for count, times in seconds.items()}, "median seconds a step")


@pytest.mark.thorough
def test_a_spare_job_from_the_keys_follows_the_run_through_a_requeue(tmp_path):
    run = Run(tmp_path, tiny.save_model(tmp_path / "model", **SMALL), spare_jobs=1, spare_partition="infer")
    with private_cluster():
        submitted = commands.hetsuite("submit", run.path)
        assert "will sample for it too" in submitted.stderr
        run.await_replicas(2)
        spare = run.worker("rollout", joined=True)
        slurm("scancel", "--batch", "--signal=USR2", submitted.stdout.strip())
        until(lambda: read_status(run.folder).get("requeues") == 1)
        run.await_replicas(2)
        assert run.worker("rollout", joined=True)["job_id"] == spare["job_id"]
        assert job_state(spare["job_id"]).restarts == 0
        run.finish()
