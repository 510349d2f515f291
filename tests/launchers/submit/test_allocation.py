"""What a job does at its end, for answers of squeue that a test cluster does not give on demand."""

import signal
import time

import pytest

from launchers.slurm.job_state import ComponentState, JobState
from launchers.submit import allocation
from launchers.submit.run import interruptible


def job(state="RUNNING", restarts=0, left=60, reason="None"):
    return JobState([ComponentState(state, restarts, True, False, left, "n1", reason)])


@pytest.mark.parametrize(
    ("answers", "progress", "requeue_works", "done"),
    [
        ([None, None, job()], {"saves": 1}, True, ["requeue"]),
        ([job(), job()], {"saves": 1}, False, ["requeue", "successor"]),
        ([job(), job("PENDING", restarts=1)], {"saves": 1}, False, ["requeue"]),
        ([job()], {"fruitless": 3}, True, ["requeue"]),
        ([job()], {"fruitless": 4}, True, []),
        ([job("COMPLETING", left=0, reason="TimeLimit")], {"saves": 1}, True, ["successor"]),
        ([job("COMPLETING", left=0, reason="TimeLimit")], {}, True, []),
        ([JobState([*job("COMPLETING").parts, *job(restarts=1).parts])], {"saves": 1}, True, []),  # an old preemption's
        ([job("COMPLETING")], {"saves": 1}, True, []),  # scancel
    ],
)
def test_a_run_goes_on_once_or_not_at_all(monkeypatch, answers, progress, requeue_works, done):
    actions, answers = [], iter(answers)

    def ask(_, action, __):
        actions.append(action)
        if not requeue_works:
            raise allocation.RunError("timed out")

    monkeypatch.setattr(allocation, "job_state", lambda _: next(answers))
    monkeypatch.setattr(allocation.cluster, "ask", ask)
    monkeypatch.setattr(allocation.time, "sleep", lambda _: None)
    control = allocation.JobControl("1", True, lambda: actions.append("successor") or "2")
    control.progress |= progress
    assert control.carry_on(lambda: None) == bool(done) and actions == done


def test_an_interrupt_that_meets_a_finalizer_is_not_lost():
    class Finalized:
        def __del__(self):
            signal.raise_signal(signal.SIGTERM)

    with pytest.raises(KeyboardInterrupt), interruptible():
        Finalized()
        time.sleep(30)
