"""However a local run ends, it says why and leaves nothing behind."""

import json
import signal

import psutil
import pytest

from tests.support.commands import alive, has_stepped, start, until, workers_of
from tests.support.harness import write_config

pytestmark = pytest.mark.slow


@pytest.fixture
def running(tmp_path, tiny_model):
    """Starts an endless run with the roles apart; afterwards none of its processes may be left."""
    started = []

    def run(**settings):
        apart = dict(recipe="grpo", train_iters=10_000, reward_workers=None, rollout={"gpus": 1})
        controller = start("run", write_config(tmp_path, tiny_model(), **apart | settings))
        started.append(psutil.Process(controller.pid))
        until(lambda: has_stepped(tmp_path / "run") or controller.poll() is not None)
        started.extend(started[0].children(recursive=True))
        return controller, workers_of(tmp_path / "run")

    yield run
    try:
        until(lambda: not alive(started), 10)
    finally:
        for process in alive(started):
            process.kill()


@pytest.mark.parametrize(
    ("victim", "number", "message"),
    [
        (("rollout", 0), signal.SIGKILL, "died from SIGKILL"),
        (("train", 1), signal.SIGSEGV, "in main"),  # its Python stack
    ],
)
def test_a_dead_worker_ends_the_run(running, tmp_path, victim, number, message):
    controller, workers = running(train={"gpus": victim[1] + 1})
    workers[victim].send_signal(number)
    output = controller.communicate(timeout=30)[0]
    assert controller.returncode == 1
    assert f"Error: {victim[0]} rank {victim[1]} " in output and message in output
    assert json.loads((tmp_path / "run" / "status.json").read_text())["state"] == "failed"


def test_a_frozen_worker_meets_the_deadline(running):
    controller, workers = running(stall_timeout=10)
    workers["rollout", 0].suspend()
    output = controller.communicate(timeout=60)[0]
    assert controller.returncode == 1
    assert "no progress for 10 s" in output and "rollout rank 0" in output and "stall_timeout" in output


@pytest.mark.parametrize(("number", "status"), [(signal.SIGINT, 130), (signal.SIGTERM, 130), (signal.SIGKILL, -9)])
def test_ending_the_controller_ends_the_workers(running, number, status):
    controller, workers = running(rollout=None)
    assert workers
    for process in (psutil.Process(controller.pid), *workers.values()):
        addresses = {each.laddr.ip for each in process.net_connections() if each.status == "LISTEN"}
        assert addresses == {"127.0.0.1"}
    controller.send_signal(number)
    output = controller.communicate(timeout=30)[0]
    assert controller.returncode == status and "Traceback" not in output
