"""When a joining job goes on, and when it gives up."""

import contextlib
from types import SimpleNamespace

import msgspec
import pytest

from launchers.slurm.job_state import ComponentState, JobState
from launchers.submit import joiner
from suite.common.errors import RunError
from suite.controller.control import Control
from suite.controller.processes import Processes
from suite.rpc.channel import Listener
from suite.rpc.joining import CREDENTIAL, Admission, Dismissal, Offer, private_folder, read_credential, write_private
from suite.rpc.launcher import Ticket
from suite.rpc.messages import Access
from tests.client.test_lag import load


@pytest.fixture
def config(tmp_path, monkeypatch):
    monkeypatch.setattr(joiner, "_POLL_SECONDS", 0.001)
    (tmp_path / "run").mkdir()
    return load(tmp_path)


def leave_credential(config, access):
    write_private(private_folder(config.run.output_dir) / CREDENTIAL, msgspec.json.encode(access))


def test_a_status_that_cannot_be_read_for_a_moment_does_not_end_it(config, monkeypatch):
    statuses = [{"state": "running"}, {}, {"state": "running"}, {"state": "finished"}]
    monkeypatch.setattr(joiner, "read_status", lambda _: statuses.pop(0))
    replicas = SimpleNamespace(check=lambda: None, attached=True)
    assert joiner._watch(config, Control(), replicas) is None and not statuses

    monkeypatch.setattr(joiner, "read_status", lambda _: {})
    monkeypatch.setattr(joiner, "_IDLE_SECONDS", 0)
    assert joiner._watch(config, Control(), replicas) is None, "the folder is gone"


def test_time_that_the_run_spent_in_the_queue_does_not_count_as_out_of_reach(config, monkeypatch):
    """Its controller was killed, so the old address stays in the folder until the next one has started."""
    clock = SimpleNamespace(now=0)
    clock.monotonic = lambda: clock.now
    clock.sleep = lambda _: setattr(clock, "now", clock.now + 60)
    monkeypatch.setattr(joiner, "time", clock)
    monkeypatch.setattr(joiner.Pace, "is_due", lambda _: True)
    monkeypatch.setattr(joiner, "read_status", lambda _: {"state": "running", "job_id": "7"})
    replicas = SimpleNamespace(check=lambda: None, attached=False, unreachable=OSError("refused"))

    def watch(starts):
        def job_state(_):
            state = "PENDING" if clock.now < starts else "RUNNING"
            return JobState([ComponentState(state, 1, True, False, None, "", "None")])

        clock.now = 0
        monkeypatch.setattr(joiner, "job_state", job_state)
        return joiner._watch(config, Control(), replicas)

    assert watch(starts=1000) == "7" and clock.now == 360
    with pytest.raises(RunError, match="cannot reach the run: refused"):
        watch(starts=330)
    assert clock.now == 660, "five minutes after it was last seen waiting"


@pytest.mark.parametrize(
    ("answer", "message"),
    [(Dismissal("no free port"), "no free port"), (Admission(Ticket("", 0, "", "rollout", ""), {}), "no such node")],
)
def test_it_ends_with_the_reason_if_no_replica_can_start(config, answer, message):
    def start(*_):
        raise RunError("no such node")

    with contextlib.closing(Listener("127.0.0.1", Offer, lambda each: (each.receive(), each.send(answer)))) as door:
        leave_credential(config, door.access)
        replicas = joiner._Replicas(config, SimpleNamespace(job_id=None, start=start))
        for thread in replicas._threads:
            thread.join(60)
        with pytest.raises(RunError, match=message):
            replicas.check()


def test_a_controller_removes_the_credential_that_a_killed_one_left(config):
    """While it reads its data, joiners would try the old address, and conclude that the network is at fault."""
    leave_credential(config, Access("127.0.0.1", 0, b""))
    Processes(config, SimpleNamespace(), Control(), print, None)
    assert read_credential(config.run.output_dir) is None
