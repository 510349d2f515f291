"""However a local run is disturbed, it goes on exactly or says why not, and leaves nothing behind."""

import json
import signal
import subprocess

import psutil
import pytest

import hetsuite
from launchers.cli import remote
from launchers.cli.logs import show_logs
from suite.common.errors import ConfigError
from suite.config.online import RECIPES
from tests.support.chaos import Chaos, finish, logged_step, outcome
from tests.support.commands import alive, start, until, workers_of
from tests.support.harness import launch, read_lines, write_config

pytestmark = pytest.mark.slow
APART = dict(recipe="grpo", train_iters=6, save_steps=2, rollout={"gpus": 1}, train={"gpus": 2})


@pytest.fixture(scope="module")
def chaos(tmp_path_factory):
    return Chaos(tmp_path_factory.mktemp("chaos"))


@pytest.mark.parametrize(
    "seed",
    [
        pytest.param(seed, id=name, marks=() if name in ("grpo", "sft") else pytest.mark.thorough)
        for seed, name in enumerate(sorted(RECIPES))
    ],
)
def test_every_recipe_ends_the_same_after_a_kill(chaos, seed):
    assert "killed" in chaos.trial(seed, "kill")


@pytest.mark.thorough
@pytest.mark.parametrize("trouble", ["damage", "reward", "disk"])
def test_a_run_ends_the_same_after_other_troubles(chaos, trouble):
    chaos.trial(sorted(RECIPES).index("grpo"), trouble)


class Gated:
    """A GRPO run whose reward waits during step 4, until it is let go."""

    def __init__(self, folder, model, **settings):
        folder.mkdir(exist_ok=True)
        self.folder, self.run, self.hold = folder, folder / "run", folder / "hold"
        (folder / "gate.py").write_text(
            "import pathlib, time\n"
            "from tests.support.chaos import logged_step\n"
            "def varied(completion_ids, **_):\n"
            "    here = pathlib.Path(__file__).parent\n"
            "    while logged_step(here / 'run') == 3 and (here / 'hold').exists():\n"
            "        (here / 'held').touch()\n"
            "        time.sleep(0.02)\n"
            "    return [sum(ids) % 7 / 7 for ids in completion_ids]\n"
        )
        self.path = write_config(folder, model, reward_funcs=[f"{folder}/gate.py:varied"], **APART | settings)

    def start(self):
        self.hold.touch()
        self.process = launch(self.path)
        until(lambda: (self.folder / "held").exists() or not self.process.is_alive())
        assert self.process.is_alive(), (self.folder / "output.log").read_text()
        found = until(self._status_while_held)["workers"]
        self.workers = {(each["roles"][0], each["rank"]): psutil.Process(each["pid"]) for each in found}
        return self

    def _status_while_held(self):
        status = hetsuite.status(self.run)
        return status["step"] == 3 and {pool["phase"] for pool in status["pools"].values()} == {"wait"} and status

    def end(self, status=0):
        self.hold.unlink(missing_ok=True)
        output = finish(self.process, self.folder, status)
        until(lambda: not alive(self.workers.values()), 30)
        return output

    def resume(self):
        finish(launch(self.path), self.folder)
        return outcome(self.run)


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory, chaos):
    return Gated(tmp_path_factory.mktemp("unbroken"), chaos.model()).resume()


def test_a_crash_beyond_max_restarts_ends_the_run_with_its_stack(tmp_path, chaos):
    gated = Gated(tmp_path, chaos.model()).start()
    gated.workers["train", 1].send_signal(signal.SIGSEGV)
    output = gated.end(1)
    assert "Error: train rank 1 " in output and "died from SIGSEGV" in output and "in main" in output
    assert "max_restarts: 0" in output and hetsuite.status(gated.run)["state"] == "failed"


def test_a_frozen_worker_is_named_in_one_report_and_restarted(tmp_path, chaos, unbroken):
    gated = Gated(tmp_path, chaos.model(), stall_timeout=15, max_restarts=1).start()
    gated.workers["train", 1].suspend()
    output = gated.end()
    report = output[output.index("no progress for 15 s in the phase ") :]
    assert output.count("no progress") == 1 and "stall_timeout" in report
    assert f"pid {gated.workers['train', 1].pid}) did not arrive" in report.splitlines()[0]
    assert "train rank 0" not in report.splitlines()[0]
    assert outcome(gated.run) == unbroken


def test_status_stacks_logs_and_cancel(tmp_path, chaos, unbroken, capsys):
    gated = Gated(tmp_path, chaos.model(), save_steps=2, logging_steps=1).start()
    status = hetsuite.status(gated.run)
    assert (status["state"], status["job_id"], len(status["workers"])) == ("running", None, 3)
    with pytest.raises(ConfigError, match="in use by process"):
        hetsuite.run(gated.path)
    stacks = remote.stacks(gated.run)
    assert "gate.py" in stacks and all(f"pid {each.pid})" in stacks for each in gated.workers.values())
    assert "no answer" not in stacks
    show_logs(gated.run, "train", None, 1, follow=False)
    assert [line.split(":")[0] for line in capsys.readouterr().out.splitlines()] == ["train-0", "train-1"]
    with pytest.raises(ConfigError, match="no log of rollout rank 5"):
        show_logs(gated.run, "rollout", 5, None, follow=False)

    watching, following = start("status", gated.run, "--watch"), start("logs", gated.run, "--follow")
    assert "running  step 3/6  reward" in (line := watching.stdout.readline()) and "rollout: wait" in line
    cancelling = start("cancel", gated.run)
    until((gated.run / ".requests" / "cancel").exists)
    remote.stacks(gated.run)  # by its answer, the controller has seen the other request too
    assert "Saved step 4 and stopped, since it was cancelled" in gated.end(1)
    for command, text in ((cancelling, "cancelled  step 4"), (watching, "cancelled"), (following, "step 4/6")):
        assert text in command.communicate(timeout=60)[0] and command.returncode == 0
    assert gated.resume() == unbroken


def test_cancel_can_skip_the_save(tmp_path, chaos):
    gated = Gated(tmp_path, chaos.model()).start()
    assert remote.cancel(gated.run, save=False).startswith("cancelled")
    assert "Traceback" not in gated.end(130) and not (gated.run / "checkpoint-4").exists()


def test_saves_by_the_clock_keep_two_and_leave_the_metrics_alone(tmp_path, chaos, unbroken):
    gated = Gated(tmp_path, chaos.model(), save_minutes=1e-9, save_steps=6).start()
    gated.workers["rollout", 0].send_signal(signal.SIGTERM)  # as Slurm warns of preemption
    until(lambda: "got SIGTERM" in hetsuite.status(gated.run).get("stopping", ""))
    assert "Saved step 4 and stopped, since it got SIGTERM" in gated.end(1)
    assert sorted(path.name for path in gated.run.glob("*checkpoint*")) == ["checkpoint-3", "checkpoint-4"]
    assert gated.resume() == unbroken


def test_a_stop_at_a_regular_save_keeps_the_optimizer_under_no_save_optim(tmp_path, chaos, unbroken):
    gated = Gated(tmp_path, chaos.model(), no_save_optim=True).start()
    gated.workers["rollout", 0].send_signal(signal.SIGTERM)
    until(lambda: hetsuite.status(gated.run).get("stopping"))
    assert "Saved step 4 and stopped" in gated.end(1)
    assert gated.resume() == unbroken
    assert [path.parent.name for path in gated.run.glob("*/optimizer")] == ["checkpoint-4"]


@pytest.mark.parametrize(("number", "status"), [(signal.SIGTERM, 130), (signal.SIGKILL, -9)])
def test_ending_the_controller_ends_the_workers(tmp_path, chaos, number, status):
    gated = Gated(tmp_path, chaos.model(), train={"gpus": 1}).start()
    for process in (psutil.Process(gated.process.pid), *gated.workers.values()):
        assert {each.laddr.ip for each in process.net_connections() if each.status == "LISTEN"} == {"127.0.0.1"}
    psutil.Process(gated.process.pid).send_signal(number)
    assert "Traceback" not in gated.end(status)
    assert hetsuite.status(gated.run)["state"] == ("lost" if number == signal.SIGKILL else "interrupted")


def test_ctrl_c_ends_the_real_command_and_its_children(tmp_path, chaos):
    controller = start(
        "run", write_config(tmp_path, chaos.model(), recipe="grpo", train_iters=10_000, reward_workers=1)
    )
    until(lambda: logged_step(tmp_path / "run") or controller.poll() is not None)
    children = psutil.Process(controller.pid).children(recursive=True)
    assert workers_of(tmp_path / "run")["train", 0] in children
    controller.send_signal(signal.SIGINT)
    assert "Traceback" not in controller.communicate(timeout=60)[0] and controller.returncode == 130
    until(lambda: not alive(children), 30)


def test_running_out_of_memory_twice_at_one_step_ends_the_run_with_advice(tmp_path, chaos, monkeypatch):
    monkeypatch.setenv("HETSUITE_SPY_FULL_AT", "2")
    output = finish(launch(write_config(tmp_path, chaos.model(), max_restarts=5)), tmp_path, 1)
    assert output.count("Restart ") == 1 and "twice at step 2" in output and "max_tokens_per_microbatch" in output


def test_a_full_disk_leaves_the_earlier_checkpoint_whole(tmp_path, chaos):
    path = write_config(tmp_path, chaos.model(), train_iters=1, save_total_limit=1, max_restarts=2)
    finish(launch(path), tmp_path)
    files = {file: file.read_bytes() for file in (tmp_path / "run" / "checkpoint-1").rglob("*") if file.is_file()}
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("HETSUITE_SPY_FILE_LIMIT", "40000")
        output = finish(launch(path, "train_iters=3", "save_steps=1"), tmp_path, 1)
    assert "disk or the quota is full" in output and "Restart" not in output
    assert [each.name for each in (tmp_path / "run").glob("*checkpoint*")] == ["checkpoint-1"]
    assert files == {file: file.read_bytes() for file in files}
    finish(launch(path, "train_iters=3"), tmp_path)
    assert [row["step"] for row in read_lines(tmp_path / "run" / "logging.jsonl")] == [1, 2, 3]


def test_breakpoints_in_a_reward_and_in_a_worker_reach_the_terminal(tmp_path, chaos):
    (tmp_path / "stops.py").write_text(
        "def reward(completions, **_):\n    secret = 6 * 7\n    breakpoint()\n    return [0.0] * len(completions)\n"
    )
    settings = dict(recipe="grpo", reward_funcs=[f"{tmp_path}/stops.py:reward"], reward_workers=1, reward_timeout=10)
    path = write_config(tmp_path, chaos.model(), debug_worker="rollout-0", **settings)
    controller = start("run", path, stdin=subprocess.PIPE)
    controller.stdin.write("p command.steps + 1000\nc\np secret\n")
    controller.stdin.flush()
    seen = ""
    while "(reward) 42" not in seen:
        seen += (line := controller.stdout.readline())
        assert line, seen
    with pytest.raises(subprocess.TimeoutExpired):
        controller.wait(12)  # at the prompt, beyond the reward's deadline
    output = seen + controller.communicate("c\n", timeout=120)[0]
    assert "(train 0) 1002" in output and "there is no input here" in output and controller.returncode == 0
    assert json.loads((tmp_path / "run" / "status.json").read_text())["state"] == "completed"
