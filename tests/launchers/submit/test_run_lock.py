import json
import os
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from launchers.cli.status import status_of
from launchers.submit.run_lock import RunLock, record_queued
from suite.checkpoint.run_folder import read_status
from suite.common.errors import ConfigError
from suite.config.load import load_config
from tests.support.harness import write_config


@pytest.fixture
def config(tmp_path, tiny_model):
    return load_config(write_config(tmp_path, tiny_model()))


def takes(config, job_id=None):
    try:
        return RunLock(config, job_id)
    except ConfigError:
        return None


def test_a_second_run_is_refused_while_the_first_lives(config):
    first = RunLock(config, "7")
    with pytest.raises(ConfigError, match="in use by job 7"):
        RunLock(config, "7")
    first.end("failed", "why")
    assert status_of(config.run.output_dir)["message"] == "why"
    assert takes(config)


def test_of_runs_that_start_together_one_gets_the_folder(config):
    with ThreadPoolExecutor(8) as threads:
        assert sum(map(bool, threads.map(takes, [config] * 8))) == 1


@pytest.mark.parametrize(
    ("owner", "silent_seconds", "free"),
    [
        ({"process_start": -5}, 0, True),  # killed, and its pid is now another's
        ({"host": "elsewhere"}, 0, False),
        ({"host": "elsewhere"}, 200, True),
        ({"host": "elsewhere", "job_id": "8", "requeues": -1}, 0, True),  # this job, before it was requeued
        ({"host": "elsewhere", "job_id": "8"}, 0, False),  # another run in this allocation
        ({"host": "elsewhere", "successor": "8"}, 0, True),
    ],
)
def test_a_dead_runs_folder_is_taken_over(config, owner, silent_seconds, free):
    path, first = config.run.output_dir / "status.json", RunLock(config, "7")
    path.write_text(json.dumps(read_status(path.parent) | owner))
    os.utime(path, (time.time() - silent_seconds,) * 2)
    assert (status_of(path.parent)["state"] == "lost") == ("process_start" in owner or silent_seconds > 0)
    assert bool(takes(config, "8")) == free
    assert not first.update({"step": 9}) and "step" not in read_status(path.parent)


def test_a_refused_rerun_leaves_the_status_alone(config):
    RunLock(config, None).end("completed", "")
    RunLock(config, None).end("refused", "")
    assert read_status(config.run.output_dir)["state"] == "completed"


def test_a_submission_does_not_replace_a_run_that_started_meanwhile(config):
    running = RunLock(config, None)
    with pytest.raises(ConfigError, match="in use by process"):
        record_queued(config, "9")
    assert running.update({"step": 1})


def test_allocations_without_a_checkpoint_are_counted(config):
    record_queued(config, "9")
    counts = []
    for saves in (0, 0, 1, 0):
        counts.append((occupancy := RunLock(config, "9")).fruitless)
        occupancy.update({"saves": saves, "fruitless": occupancy.fruitless})
        occupancy.end("requeued", "")
    assert counts == [0, 1, 2, 0]
