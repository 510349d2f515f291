import socket

import pytest

from launchers.start.local import LocalLauncher
from suite.common.errors import RunError
from suite.config.load import load_config
from suite.rpc.channel import Channel
from suite.rpc.messages import Generate, Probe, Probed, Reply
from suite.rpc.workers import Workers
from tests.support.harness import forking_launcher, write_config


def test_strangers_are_dropped_and_a_failure_comes_with_its_traceback(tmp_path, tiny_model):
    config = load_config(write_config(tmp_path, tiny_model(), gpus=2))
    with forking_launcher(config, tmp_path) as launcher, Workers(config.pools, launcher, tmp_path) as workers:
        address = workers._listener.access.address, workers._listener.access.port
        with socket.create_connection(address), socket.create_connection(address) as noisy:
            noisy.sendall(b"GET / HTTP/1.1\r\n" * 20)
            with pytest.raises(OSError):
                Channel(socket.create_connection(address), b"another secret", accepting=False, receives=Reply)
            sent = [workers.send(worker, Probe(config.model_dump_json())) for worker in workers.all]
            assert [type(reply) for reply in workers.wait(sent, "start", 100, "")] == [Probed, Probed]

        with pytest.raises(RunError, match=r"(?s)train rank 1 \(node .*Traceback.*the train pool cannot Generate"):
            workers.wait([workers.send(workers.all[1], Generate(0, []))], "generate", 100, "")
    assert all(worker.process.poll() is not None for worker in workers.all)


def test_a_worker_that_cannot_start_shows_its_output(tmp_path, tiny_model):
    config = load_config(write_config(tmp_path, tiny_model()))
    launcher = LocalLauncher(config.pools, ["sh", "-c", "echo no module named torch; exit 3"])
    with Workers(config.pools, launcher, tmp_path) as workers, pytest.raises(RunError) as failure:
        workers.wait([workers.send(workers.all[0], Probe(""))], "start", 100, "")
    assert "train rank 0 died with exit status 3" in str(failure.value) and "no module named torch" in str(
        failure.value
    )
