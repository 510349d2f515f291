"""What telemetry costs, in CPU time. `pytest -s` shows the figures."""

import gc
import queue
import socket
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

from suite.batch.groups import Branch, Group
from suite.batch.microbatch import lay_out
from suite.common import phases
from suite.device.device import Device
from suite.device.flops import pass_flops
from suite.losses.loss import HeadSpec
from suite.rpc.channel import Channel
from suite.rpc.messages import Forward, Generate, Hello, MicrobatchInput, Publish, Request, phase_of
from suite.rpc.usage import Usage
from suite.telemetry.recorder import Recorder
from suite.telemetry.usage_record import read_usage
from suite.telemetry.worker_monitor import WorkerMonitor
from tests.support.simulation import MODEL, configure, simulate

pytestmark = pytest.mark.slow

QUICK_START_STEP = 4.0  # seconds, rounded down
FASTER = 20  # times as fast as the real thing, in steps, samples and writes alike
STEPS = 30


@pytest.fixture(autouse=True)
def _without_other_tests_garbage():
    gc.collect()
    gc.freeze()
    yield
    gc.unfreeze()


def test_telemetry_costs_under_a_hundredth_of_a_quick_start_step(tmp_path, driver, monkeypatch):
    """The quick start's commands pass through a real monitor, channel and Recorder. Sleep stands in for their work."""
    monkeypatch.setattr("suite.telemetry.recorder._WRITE_SECONDS", 30 / FASTER)
    monkeypatch.setattr("suite.telemetry.report.write_report", lambda *_, **__: None)
    monkeypatch.setattr(phases, "_listeners", [])
    monkeypatch.setattr(Device, "identity", lambda _: ("H100", "instance"))
    config, hello = configure(tmp_path, telemetry_seconds=2 / FASTER), Hello("train", 0, 0, "node", 1)
    groups = [Group(np.arange(45), [Branch(np.arange(10), np.ones(10, bool))] * 8)] * 6
    batch, forward = (
        lay_out(groups),
        dict(model="policy", microbatches=[MicrobatchInput(groups, [], {})], head_spec=HeadSpec()),
    )
    requests = [Request(0, np.arange(45), [(0,)] * 8, 10)] * 6
    commands = [Publish(0, False), Generate(0, requests), Forward(**forward), Forward(**forward, step=1)]
    completions = [{"prompt": [{"role": "user", "content": "What is 1 + 2?"}], "completion": "3", "reward": 1.0}] * 48

    with socket.create_server(("127.0.0.1", 0)) as server, ThreadPoolExecutor(1) as worker:
        near = worker.submit(Channel, socket.create_connection(server.getsockname()), b"", False, Usage)
        far, received = Channel(server.accept()[0], b"", True, Usage), queue.SimpleQueue()
        monitor = worker.submit(WorkerMonitor, "train", 0, near.result().send).result()
        monitor.start(config, Device(torch.device("cpu"), False))

        def handle(command):
            with monitor.measuring(command):
                time.sleep(QUICK_START_STEP / FASTER / len(commands))
                if isinstance(command, Forward):
                    phases.count("flops", pass_flops(MODEL, batch, True, True, False))
                    phases.own_work_done()

        def listen():
            while (usage := far.receive()).clock:
                recorder.receive(hello, usage)
                if usage.work:
                    received.put(usage)

        with Recorder(config, None, print) as recorder:
            recorder.begin(MODEL, "bfloat16", 0, STEPS)
            (listener := threading.Thread(target=listen, daemon=True)).start()
            started = time.process_time()
            for step in range(1, STEPS + 1):
                with recorder.step(row := {"step": step, "tokens": 480}):
                    for command in commands:
                        with phases.phase(phase_of(command)):
                            worker.submit(handle, command).result()
                            received.get(timeout=60)
                recorder.log(row)
                recorder.samples(step, completions)
            cost = (time.process_time() - started) / STEPS
        monitor.monitor.stop()
        near.result().send(Usage(0))
        listener.join()
        near.result().close()
        far.close()
    print(f"{cost * 1000:.1f} ms a step: {cost / QUICK_START_STEP:.2%} of {QUICK_START_STEP} s")
    assert "power_watts" in (config.run.output_dir / "telemetry.jsonl").read_text()
    # This tiny model's MFU rounds to 0, so check its numerator: two passes of the policy in each step.
    assert read_usage(config.run.output_dir).steps.flops == STEPS * 2 * pass_flops(MODEL, batch, True, True, False)
    assert cost < QUICK_START_STEP / 100


def test_the_controller_keeps_up_with_512_workers(tmp_path):
    with simulate(configure(tmp_path, train={"gpus": 256}, rollout={"gpus": 256}, global_batch_size=256)) as cluster:
        started = time.process_time()
        for step in range(1, 11):
            cluster.step(step)
        cost = (time.process_time() - started) / 10
    print(f"{cost * 1000:.0f} ms for one command and one sample from each of 512 workers")
    assert cost < 0.5 and not cluster.said
