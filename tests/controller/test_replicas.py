"""Replicas that die, freeze, join and leave while the trainer trains."""

import collections
import contextlib
import signal
import stat

import msgspec
import psutil
import pytest

import hetsuite
from launchers.submit.spare_jobs import join
from suite.checkpoint.run_folder import read_status
from suite.common.errors import ConfigError
from suite.rpc.channel import WrongSecret, connect
from suite.rpc.joining import Admission, read_credential
from suite.rpc.messages import Forward
from suite.rpc.workers import Workers
from tests.support import commands, parity
from tests.support.chaos import finish, logged_step, outcome
from tests.support.commands import until
from tests.support.harness import launch, layout, read_lines, train, write_config

pytestmark = pytest.mark.slow
SETTINGS = dict(recipe="grpo", beta=0, train_iters=4, rollout={"gpus": 2})
GATE = """
import pathlib, time

def gate(completions):
    (flag := pathlib.Path(__file__).with_name("scoring")).touch()
    while flag.exists():
        time.sleep(0.05)
    return [1.0] * len(completions)
"""


class Troubled:
    def __init__(self, folder, model, **settings):
        self.folder, self.run = folder, folder / "run"
        self.path = write_config(folder, model, **SETTINGS | settings)

    def start(self):
        (self.folder / "hold-update-1").touch()
        self.process = launch(self.path, probes=["tests.support.slow_sampler"])
        until(lambda: read_status(self.run).get("pools", {}).get("train", {}).get("phase") == "train")
        return self

    def in_the_middle_of_a_batch(self):
        """Return the replicas' processes."""
        (self.folder / "hold-sampling").touch()
        (self.folder / "hold-update-1").unlink()
        until((self.folder / "held").exists)
        return [psutil.Process(each["pid"]) for each in read_status(self.run)["workers"] if each["pool"] == "rollout"]

    def end(self, status=0):
        for name in ("hold-sampling", "hold-update-1"):
            (self.folder / name).unlink(missing_ok=True)
        return finish(self.process, self.folder, status)


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory, tiny_model):
    troubled = Troubled(tmp_path_factory.mktemp("unbroken"), tiny_model()).start()
    troubled.end()
    return outcome(troubled.run)


def test_at_lag_0_a_killed_and_a_frozen_replica_change_no_bit(tmp_path, tiny_model, unbroken):
    troubled = Troubled(tmp_path, tiny_model(), stall_timeout=6).start()
    killed, frozen = troubled.in_the_middle_of_a_batch()
    frozen.send_signal(signal.SIGSTOP)
    killed.kill()
    output = troubled.end()
    assert "died from SIGKILL" in output and "no progress for 6 s" in output and "Restart" not in output
    assert outcome(troubled.run) == unbroken and not commands.alive([frozen])


def test_a_replica_that_freezes_while_it_is_idle_is_found(tmp_path, tiny_model):
    troubled = Troubled(
        tmp_path,
        tiny_model(),
        stall_timeout=5,
        max_replica_restarts=0,
        train_iters=1,
        reward_workers=1,
        reward_funcs=f"{tmp_path}/gate.py:gate",
    )
    (tmp_path / "gate.py").write_text(GATE)
    troubled.process = launch(troubled.path)
    until((tmp_path / "scoring").exists)
    workers = until(
        lambda: [each for each in read_status(troubled.run).get("workers", ()) if each["pool"] == "rollout"]
    )
    frozen = psutil.Process(workers[0]["pid"])
    frozen.send_signal(signal.SIGSTOP)
    until(lambda: "A replica is lost" in (tmp_path / "output.log").read_text(), 60)
    (tmp_path / "scoring").unlink()
    assert "no progress for 5 s in the phase wait" in troubled.end()


def test_with_no_replica_left_the_run_waits_then_saves_and_stops(tmp_path, tiny_model, unbroken):
    troubled = Troubled(tmp_path, tiny_model(), max_replica_restarts=0, replica_wait=1).start()
    for replica in troubled.in_the_middle_of_a_batch():
        replica.kill()
    assert "Saved step 1 and stopped, since no replica is left to sample." in troubled.end(status=1)
    assert hetsuite.status(troubled.run)["state"] == "stopped"
    finish(launch(troubled.path), tmp_path)
    assert outcome(troubled.run) == unbroken


def test_a_joiner_stands_in_and_only_with_the_credential(tmp_path, tiny_model, unbroken):
    troubled = Troubled(tmp_path, tiny_model(), max_replica_restarts=0).start()
    modes = [stat.S_IMODE(path.stat().st_mode) for path in (troubled.run / "joining", *troubled.run.glob("joining/*"))]
    assert modes == [0o700, 0o600, 0o600]
    with pytest.raises(WrongSecret):
        connect(msgspec.structs.replace(read_credential(troubled.run), secret=b"guess"), Admission)
    for override, message in (
        ("lr=1", "`lr` is the run's to set"),
        ("rollout.slurm.partion=a", "Did you mean `partition`"),
    ):
        with pytest.raises(ConfigError, match=message):
            join(troubled.run, [override])

    joiner = commands.start("join", troubled.run, "rollout.gpus=1")
    with contextlib.ExitStack() as stack:
        stack.callback(joiner.kill)
        until(lambda: read_status(troubled.run).get("replicas") == 3)
        assert "Replicas: 3" in (shown := commands.hetsuite("status", troubled.run).stdout) and ", joined" in shown
        for replica in troubled.in_the_middle_of_a_batch()[:2]:
            replica.kill()
        output = troubled.end()
        said = joiner.communicate(timeout=60)[0]
    assert joiner.returncode == 0 and "only stand in for lost ones" in said and said.endswith("The run has ended.\n")
    assert "without the run's credential was turned away" in output and "has joined" in output
    assert outcome(troubled.run) == unbroken and logged_step(troubled.run) == 4
    assert [row["rollout_replicas"] for row in read_lines(troubled.run / "logging.jsonl")][-1] == 1
    with pytest.raises(ConfigError, match="neither running nor queued"):
        join(troubled.run, [])


def test_microbatches_leave_the_controller_once_for_each_data_parallel_replica(tmp_path, tiny_model, monkeypatch):
    given, send = collections.Counter(), Workers.send

    def sending(workers, worker, command):
        if isinstance(command, Forward):
            given[worker.rank] += len(command.microbatches)
        return send(workers, worker, command)

    monkeypatch.setattr(Workers, "send", sending)
    trace = train(tmp_path, tiny_model(), train_iters=1, **layout(pp=2, dp=2))
    parity.assert_matches(trace, parity.sft_loss)
    assert [bool(given[rank]) for rank in range(4)] == [True, True, False, False]
