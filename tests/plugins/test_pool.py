"""Users' code that starts processes, and that outlives or loses the ones around it."""

import contextlib
import signal
import subprocess
import sys
import time

import psutil
import pytest

from suite.environments.calls import ToolCall
from tests.support.harness import ROOT
from tests.support.toolbox import open_toolbox

pytestmark = pytest.mark.timeout(120)

PLUGIN = """
import multiprocessing, os, pathlib, signal, subprocess, time

def square(number):
    return number * number

def squares(method: str):
    with multiprocessing.get_context(method).Pool(2) as pool:
        total = sum(pool.map(square, [1, 2, 3]))
    busy = multiprocessing.get_context(method).Process(target=time.sleep, args=[600])
    busy.start()
    busy.terminate()
    busy.join()
    return total

def parallel(method):
    return [squares(method[0])]

def warned():
    os.kill(os.getpid(), signal.SIGTERM)
    return [1]

def _start_others():
    forked = multiprocessing.get_context("fork").Process(target=time.sleep, args=[600])
    forked.start()
    print(os.getpid(), forked.pid, subprocess.Popen(["sleep", "600"]).pid, flush=True)

def spins():
    _start_others()
    sum(range(10**15))  # in C, holding the interpreter's lock

def dies():
    _start_others()
    os._exit(5)
"""
CONTROLLER = """
import signal, sys
import numpy as np
from suite.batch.groups import Example, Group
from suite.config.rewards import RewardSettings
from suite.rewards.scoring import Attempt, Rewards

spec, workers, method = sys.argv[1:]
signal.signal(signal.SIGTERM, lambda *_: None)
example = Example("rows:1", Group(np.zeros(0), []), prompt="", columns={"method": method})
with Rewards(RewardSettings(reward_funcs=[spec], reward_workers=int(workers)), 1, lambda: None) as rewards:
    print(rewards.score([Attempt(example, "", [1])]).total[0])
"""


@pytest.fixture
def plugin(tmp_path):
    (tmp_path / "my plugin.py").write_text(PLUGIN)
    return tmp_path / "my plugin.py"


@contextlib.contextmanager
def controller(spec, workers=1, method=""):
    command = [sys.executable, "-c", CONTROLLER, spec, str(workers), method]
    with subprocess.Popen(command, cwd=ROOT, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as process:
        try:
            yield process
        finally:
            process.kill()


def survivors(pids):
    """Those that still run after some seconds, which are then killed."""

    def runs(pid):
        with contextlib.suppress(psutil.NoSuchProcess):
            return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE

    deadline = time.monotonic() + 20
    while (left := list(filter(runs, pids))) and time.monotonic() < deadline:
        time.sleep(0.05)
    for pid in left:
        psutil.Process(pid).kill()
    return left


@pytest.mark.parametrize("method", ["fork", "spawn"])
@pytest.mark.parametrize("workers", [0, 1])
def test_a_reward_may_use_multiprocessing(plugin, workers, method):
    with controller(f"{plugin}:parallel", workers, method) as process:
        assert process.communicate(timeout=100) == ("14.0\n", "")


def test_a_tool_may_use_multiprocessing(plugin):
    calls = [ToolCall("squares", {"method": method}) for method in ("fork", "spawn")]
    with open_toolbox(tools=f"{plugin}:squares") as box:
        assert [message["content"] for message in box.call(calls, 0).result().messages] == ["14", "14"]


def test_a_reward_outlasts_slurms_warning(plugin):
    with controller(f"{plugin}:warned") as process:
        assert process.communicate(timeout=100) == ("1.0\n", "")


def test_a_killed_controller_leaves_no_process_though_a_reward_spins_in_c(plugin):
    with controller(f"{plugin}:spins") as process:
        pids = list(map(int, process.stdout.readline().split()))
        while psutil.Process(pids[0]).status() != psutil.STATUS_RUNNING:
            time.sleep(0.05)
        process.send_signal(signal.SIGKILL)
        assert len(pids) == 3 and not survivors(pids)


def test_a_reward_that_dies_takes_its_children_with_it(plugin):
    with controller(f"{plugin}:dies") as process:
        output, errors = process.communicate(timeout=100)
    assert "failed on the row rows:1: its process died with status 5" in errors
    assert output and not survivors(list(map(int, output.split())))
