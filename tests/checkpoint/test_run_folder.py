import pytest

from suite.checkpoint import run_folder
from suite.common.errors import ConfigError
from suite.common.json_log import JsonlLog
from suite.config.load import load_config
from tests.support.harness import write_config


@pytest.fixture
def config(tmp_path, tiny_model):
    return load_config(write_config(tmp_path, tiny_model()))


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
    JsonlLog(path).rewind(0)
    assert not path.exists() and next(logs.glob("before-*-logging.jsonl")).read_text() == '{"iteration": "1/9"}\n'
