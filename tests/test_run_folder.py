import json
import os
import time

import pytest

from suite import run_folder
from suite.config.load import load_config
from suite.errors import ConfigError, RunError
from suite.telemetry.journal import Journal
from tests.support.harness import write_config


@pytest.fixture
def config(tmp_path, tiny_model):
    return load_config(write_config(tmp_path, tiny_model()))


def test_a_second_run_is_refused_while_the_first_lives(config):
    with pytest.raises(RunError), run_folder.occupy(config, "7"):
        with pytest.raises(ConfigError, match="in use by job 7"), run_folder.occupy(config, "7"):
            pass
        assert run_folder.read_status(config)["state"] == "running"
        raise RunError
    assert run_folder.read_status(config)["state"] == "failed"
    with run_folder.occupy(config, None):
        pass
    assert run_folder.read_status(config)["state"] == "completed"


@pytest.mark.parametrize(
    ("owner", "silent_seconds", "free"),
    [
        ({"process_start": -5}, 0, True),  # killed, and its pid is now another's
        ({"host": "elsewhere"}, 0, False),
        ({"host": "elsewhere"}, 200, True),
        ({"host": "elsewhere", "job_id": "8"}, 0, True),  # this job, before it was requeued
    ],
)
def test_a_dead_runs_folder_is_taken_over(config, owner, silent_seconds, free):
    path = config.run.output_dir / "status.json"
    with run_folder.occupy(config, "7"):
        left_behind = run_folder.read_status(config) | owner
    path.write_text(json.dumps(left_behind))
    os.utime(path, (time.time() - silent_seconds,) * 2)
    try:
        with run_folder.occupy(config, "8"):
            taken = True
    except ConfigError:
        taken = False
    assert taken == free


def test_a_refused_rerun_leaves_the_status_alone(config):
    with run_folder.occupy(config, None):
        pass
    with pytest.raises(ConfigError), run_folder.occupy(config, None):
        raise ConfigError
    assert run_folder.read_status(config)["state"] == "completed"


@pytest.mark.parametrize("name", ["args.json", "completions.jsonl"])
def test_a_folder_with_another_tools_files_is_refused(config, name):
    config.run.output_dir.mkdir()
    (config.run.output_dir / name).write_text('{"lr": 1}')
    with pytest.raises(ConfigError, match=f"holds {name}, which hetsuite did not write"):
        run_folder.make_folder(config)
    assert [path.name for path in config.run.output_dir.iterdir()] == [name]


def test_starting_over_keeps_what_was_logged_before(config):
    logs, path = run_folder.make_folder(config), config.run.output_dir / "logging.jsonl"
    path.write_text('{"iteration": "1/9"}\n')
    Journal(path).rewind(0)
    assert not path.exists() and next(logs.glob("before-*-logging.jsonl")).read_text() == '{"iteration": "1/9"}\n'
