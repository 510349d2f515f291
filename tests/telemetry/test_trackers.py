"""The real wandb and TensorBoard clients, and what they wrote. No test reaches beyond the loopback interface."""

import contextlib
import json
import socket
import struct
from collections import defaultdict
from types import SimpleNamespace

import psutil
import pytest

from suite.checkpoint.run_folder import write_arguments
from suite.common.errors import RunError
from tests.support import commands
from tests.support.harness import train, write_config
from tests.support.simulation import configure, simulate
from tests.support.wandb_server import serve_wandb

pytestmark = pytest.mark.slow

KEY = "0123456789" * 4
REWARD = """
import os, pathlib, time
calls = []
def reward(completion_ids, **_):
    calls.append(len(completion_ids))
    if os.environ.get("HANG") and calls.count(16) == 6:  # in step 6; a validation is smaller
        pathlib.Path(os.environ["HANG"]).touch()
        time.sleep(300)
    return [sum(ids) % 7 / 7 for ids in completion_ids]
"""


@pytest.fixture(autouse=True)
def server(tmp_path, monkeypatch):
    """wandb's address is a port of the test's own, which refuses connections unless the test listens."""
    with socket.socket() as port:
        port.bind(("127.0.0.1", 0))
        monkeypatch.setenv("WANDB_BASE_URL", f"http://127.0.0.1:{port.getsockname()[1]}")
        monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
        monkeypatch.setenv("WANDB_API_KEY", KEY)
        monkeypatch.setenv("HOME", str(tmp_path))
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        monkeypatch.setattr("suite.telemetry.trackers.FINISH_SECONDS", 200)  # for a slow machine's imports
        yield port


def records(path):
    """A .wandb file is a LevelDB log of protocol buffers: blocks of 32 KiB, cut into checksummed pieces."""
    from wandb.proto.wandb_internal_pb2 import Record

    data, at, whole = path.read_bytes(), 7, b""
    while at + 7 <= len(data):
        if (room := 32768 - at % 32768) < 7:
            at += room
            continue
        _, length, kind = struct.unpack_from("<IHB", data, at)
        whole, at = whole + data[at + 7 : at + 7 + length], at + 7 + length
        if kind in (1, 4) and at <= len(data):  # a whole record, or its last piece
            yield Record.FromString(whole)
            whole = b""


def read_wandb(run):
    """All that `wandb sync` would upload, in its order."""
    found = SimpleNamespace(ids=set(), labels=set(), rows=[], config={}, axes={}, exits=[])
    for path in sorted(run.glob("wandb/offline-run-*/*.wandb")):
        found.ids.add(path.stem.removeprefix("run-"))
        for record in records(path):
            for item in (*record.run.config.update, *record.config.update):
                found.config[item.key] = json.loads(item.value_json)
            if record.HasField("run"):
                found.labels.add((record.run.run_group, *record.run.tags))
            if items := record.history.item:
                row = {item.key or ".".join(item.nested_key): json.loads(item.value_json) for item in items}
                found.rows.append(row | {"_step": record.history.step.num})
            if record.HasField("metric"):
                found.axes[record.metric.glob_name or record.metric.name] = record.metric.step_metric
            if record.HasField("exit"):
                found.exits.append(record.exit.exit_code)
    own_steps = [row["_step"] for row in found.rows]
    assert own_steps == sorted(set(own_steps)), "wandb drops a row whose own step goes back"
    assert not [path for path in run.rglob("*") if path.is_file() and KEY.encode() in path.read_bytes()]
    return found


def read_tensorboard(run, name):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    return [(event.step, event.value) for event in EventAccumulator(str(run / "tensorboard")).Reload().Scalars(name)]


def test_one_run_has_every_step_across_a_kill_and_a_resume(tmp_path, tiny_model):
    (tmp_path / "reward.py").write_text(REWARD)
    settings = dict(
        recipe="grpo", reward_funcs=[f"{tmp_path}/reward.py:reward"], train_iters=7, save_steps=3, eval_steps=2,
        split_dataset_ratio=0.05, max_completion_length=3, beta=0, report_to=["wandb", "tensorboard"],
        telemetry_seconds=0.1, async_save=False,
    )  # fmt: skip
    run, hung = tmp_path / "run", tmp_path / "hung"
    first = commands.start("run", write_config(tmp_path, tiny_model(), **settings), before=["env", f"HANG={hung}"])
    try:
        commands.until(lambda: hung.exists() or first.poll() is not None, 250)
        assert first.poll() is None, first.stdout.read()
        commands.until(lambda: (run / "checkpoint-3").exists() and list(run.glob("wandb/offline-run-*/*.wandb")))
    finally:  # as Slurm does: everything at once, with no last word
        with contextlib.suppress(psutil.NoSuchProcess):
            for process in (*reversed(psutil.Process(first.pid).children(recursive=True)), first):
                with contextlib.suppress(psutil.NoSuchProcess):
                    process.kill()
        first.communicate()

    trace = train(tmp_path, tiny_model(), tensors=False, **settings)
    wandb = read_wandb(run)
    assert len(trace.steps) == 4 and len(wandb.ids) == 1 and len(list(run.glob("wandb/offline-run-*"))) == 2
    for name in ("loss", "reward", "eval_reward", "time/generate"):
        logged = {row["step"]: row[name] for row in trace.rows if name in row}
        assert {row["step"]: row[name] for row in wandb.rows if name in row} == logged
        assert read_tensorboard(run, name) == [(step, pytest.approx(value)) for step, value in logged.items()]
    assert {row["step"] for row in wandb.rows if "loss" in row} == set(range(1, 8))
    assert any("train+rollout/host_cpu" in row for row in wandb.rows) and wandb.config["train_iters"] == 7


def test_steps_taken_again_are_not_dropped(tmp_path):
    with simulate(configure(tmp_path, rollout={"gpus": 2})) as cluster:  # before tracking is turned on
        cluster.step(1)
    labels = dict(wandb_group="rates", wandb_tags=["a", "b"])
    config = configure(tmp_path, report_to=["wandb", "tensorboard"], rollout={"gpus": 2}, **labels)
    with pytest.raises(KeyboardInterrupt), simulate(config, done=1, job_id="41") as cluster:
        for step in range(2, 6):
            cluster.step(step)
        cluster.validate(5)
        cluster.begin(3)  # a restart
        cluster.step(4, train=5)
        cluster.recorder._trackers.wait = lambda _, wait=cluster.recorder._trackers.wait: wait(False)  # however slow
        raise KeyboardInterrupt
    with pytest.raises(RunError), simulate(config, done=3, job_id="42") as cluster:
        cluster.recorder.samples(
            4, [{"prompt": "<b>2+2", "completion": text, "reward": 1.0 * n} for n, text in enumerate("54")]
        )
        cluster.step(4, train=7)
        raise RunError("the end")

    wandb, steps = read_wandb(config.run.output_dir), defaultdict(list)
    for row in wandb.rows:
        steps[row["step"]] += [row[name] for name in ("time/train", "eval_reward") if name in row]
    assert steps == {1: [2], 2: [2], 3: [2], 4: [2, 5, 7], 5: [2, 0.05]} and not cluster.said
    assert read_tensorboard(config.run.output_dir, "time/train") == [(1, 2), (2, 2), (3, 2), (4, 7)]
    assert (len(wandb.ids), wandb.axes["*"], wandb.exits, wandb.config["slurm_job_id"]) == (1, "step", [0, 1], "42")
    assert [wandb.rows[1][key] for key in ("rollout/utilisation", "rollout/energy_joules")] == [0.9, 6000]
    assert wandb.labels == {("rates", "a", "b")}
    table = json.loads(next(config.run.output_dir.glob("wandb/*/files/media/table/*.json")).read_text())
    assert table["data"] == [[4, "<b>2+2", "4", 1], [4, "<b>2+2", "5", 0]]


def test_wandbs_table_has_whole_episodes_as_text(tmp_path):
    def said(role, content, **more):
        return {"role": role, "content": content, **more}

    call = {"type": "function", "id": "call00000", "function": {"name": "add", "arguments": {"a": "é"}}}
    turns = [said("assistant", "so", reasoning_content="hm", tool_calls=[call]), said("tool", "4")]
    turns.append(said("assistant", "It is 4."))
    prompt, aside = [said("user", "2+2")], [said("user", "check it"), said("assistant", "right")]
    row = {"prompt": prompt, "completion": "its tokens", "messages": turns}
    config = configure(tmp_path, report_to="wandb", rollout={"gpus": 2})
    with simulate(config) as cluster:
        branched = row | {"branches": [prompt + turns, aside], "reward": 1.0}
        cluster.recorder.samples(1, [row | {"reward": 0.0}, branched])
        cluster.step(1)
        failed = {"prompt": prompt, "completion": "", "reward": None, "failure": "the agent hung"}
        cluster.recorder.samples(2, [failed, row | {"reward": 0.5}])
        cluster.step(2)

    run = config.run.output_dir
    *_, path = (row["completions.path"] for row in read_wandb(run).rows if "completions.path" in row)
    table = json.loads(next(run.glob(f"wandb/offline-run-*/files/{path}")).read_text())
    whole = f"assistant: <think>hm</think>so{json.dumps([call], ensure_ascii=False)}\ntool: 4\nassistant: It is 4."
    assert table["columns"] == ["step", "prompt", "completion", "reward"] and not cluster.said
    assert table["data"] == [
        [1, "user: 2+2", f"[branch 1]\nuser: 2+2\n{whole}\n\n[branch 2]\nuser: check it\nassistant: right", 1],
        [1, "user: 2+2", whole, 0],
        [2, "user: 2+2", whole, 0.5],
        [2, "user: 2+2", "[left out] the agent hung", None],
    ]


@pytest.mark.parametrize(("fault", "warning"), [("kill", "has stopped"), ("suspend", "did not finish in time")])
def test_a_tracker_that_dies_or_hangs_is_reported(tmp_path, monkeypatch, fault, warning):
    monkeypatch.setattr("suite.telemetry.trackers.FINISH_SECONDS", 0)
    with simulate(configure(tmp_path, report_to="tensorboard")) as cluster:
        getattr(psutil.Process(cluster.recorder._trackers._process.pid), fault)()
        cluster.step(1)
        commands.until(lambda: cluster.said or fault == "suspend")
    assert len(cluster.said) == 1 and warning in cluster.said[0]


@pytest.mark.parametrize("fault", ["no key", "refused", "silent"])
def test_wandb_falls_back_to_offline(tmp_path, server, monkeypatch, fault):
    monkeypatch.setenv("WANDB_MODE", "online")
    monkeypatch.setenv("WANDB_INIT_TIMEOUT", "3")
    if fault == "no key":
        monkeypatch.delenv("WANDB_API_KEY")
    if fault == "silent":
        server.listen()
    config, before = configure(tmp_path, report_to="wandb"), set(psutil.Process().children(recursive=True))
    with simulate(config) as cluster:
        (tracker := psutil.Process(cluster.recorder._trackers._process.pid)).suspend()
        for step in (1, 2):  # they do not wait for it
            cluster.step(step)
        tracker.resume()
    assert len(cluster.said) == 1 and "logs offline. `hetsuite sync" in cluster.said[0], cluster.said
    assert [row["loss"] for row in read_wandb(config.run.output_dir).rows] == [1, 0.5]
    assert not commands.alive(set(psutil.Process().children(recursive=True)) - before)


def test_sync_delivers_every_step_once_whatever_became_of_the_offline_files(tmp_path, monkeypatch):
    config = configure(tmp_path, report_to="wandb", wandb_group="rates", rollout={"gpus": 2})
    run = config.run.output_dir
    write_arguments(config, "bfloat16")
    with monkeypatch.context() as patch:
        patch.setenv("WANDB_PROJECT", "of-the-job")
        with simulate(config) as cluster:
            for step in (1, 2, 3):
                cluster.step(step)
            cluster.begin(2)  # a restart
            cluster.step(3, train=5)
    (offline,) = run.glob("wandb/offline-run-*/*.wandb")
    offline.write_bytes(offline.read_bytes()[:100])

    with serve_wandb() as stored:
        monkeypatch.setenv("WANDB_BASE_URL", stored.address)
        assert "Sent 3 new rows" in (done := commands.hetsuite("sync", run)).stdout, done.stderr
        with simulate(configure(tmp_path, rollout={"gpus": 2}), done=3) as cluster:
            cluster.validate(3)
            cluster.step(4)
        assert "Sent 2 new rows" in (done := commands.hetsuite("sync", run)).stdout, done.stderr
        monkeypatch.setenv("WANDB_MODE", "online")
        with simulate(config, done=4) as cluster:
            cluster.step(5)
    rows = [(row["step"], row.get("time/train", "validation")) for row in stored.history]
    assert rows == [(1, 2), (2, 2), (3, 5), (3, "validation"), (4, 2), (5, 2)]
    assert stored.history[1]["rollout/energy_joules"] == 6000
    assert (stored.names["name"], stored.names["groupName"]) == (offline.stem.removeprefix("run-"), "rates")
    assert "/of-the-job/" in done.stdout
