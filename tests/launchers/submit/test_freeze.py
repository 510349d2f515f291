import json
import os
import subprocess
import sys

import pytest

from launchers.start.environment import POOL_VARIABLES
from launchers.submit.freeze import frozen, thaw
from suite.common.errors import ConfigError
from suite.config.experiment import experiment
from suite.config.load import load_config
from tests.support.harness import write_config

PROJECT = {
    "rewards/main.py": """
import importlib, sys
from pathlib import Path
sys.path += [str(Path(__file__).parent.parent), str(Path(__file__).parent / "vendor")]
import neighbour, vendored
from shared.inner import deep
def score(**_):
    import late
    words = (Path(__file__).parent / f"{'word'}s.txt").read_text(), (Path(__file__).parents[1] / "top.txt").read_text()
    return [neighbour.X, vendored.X, deep.X, late.X, importlib.import_module("named").X, *words]
""",
    "rewards/neighbour.py": "X = 'old'",
    "rewards/late.py": "X = 'old'",
    "rewards/named.py": "X = 'old'",
    "rewards/vendor/vendored.py": "X = 'old'",
    "rewards/words.txt": "data",
    "top.txt": "data",
    "shared/__init__.py": "",
    "shared/inner/deep.py": "from ..constants import X",
    "shared/constants.py": "X = 'old'",
    "other/main.py": "def score(**_): return ['old twin']",
    "local/rules.py": "from . import limits\ndef score(**_): return [limits.X]",
    "local/limits.py": "X = 'old module'",
    "chat.jinja": "old template",
}
JOB = """
import json, pathlib, sys
from launchers.submit.freeze import thaw
from suite.rewards.functions import load_reward
config = thaw(sys.stdin.read())
values = [value for spec in config.rewards.reward_funcs for value in load_reward(spec)()]
print(json.dumps([*values, pathlib.Path(config.data.chat_template).read_text()]))
"""


@pytest.fixture
def load(tmp_path, tiny_model, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("HETSUITE_MODULES", "PYTHONSAFEPATH"):  # so that what `thaw` does to them is undone
        monkeypatch.setenv(name, "")

    def loaded(files, **settings):
        for name, text in files.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(text)
        return load_config(write_config(tmp_path, tiny_model(), recipe="grpo", **settings))

    return loaded


def test_edits_after_submitting_do_not_reach_the_job(load, tmp_path):
    specs = ["rewards/main.py:score", "rewards/../other/main.py:score", "local.rules:score"]
    config = load(PROJECT, reward_funcs=specs, chat_template="chat.jinja")
    with frozen(config) as text:
        assert experiment(thaw(text)) == experiment(config)
    for name, source in PROJECT.items():
        (tmp_path / name).write_text(source.replace("old", "newer"))
    (tmp_path / "rewards" / "main.py").unlink()

    done = subprocess.run([sys.executable, "-P", "-c", JOB], input=text, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert json.loads(done.stdout) == [*["old"] * 5, "data", "data", "old twin", "old module", "old template"]
    links = [path for path in (tmp_path / "run").rglob("*") if path.is_symlink()]
    assert links and not any((tmp_path / "run").is_relative_to(link.resolve()) for link in links)


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("\nimport not_installed", "cannot load {}/bad.py:score: ModuleNotFoundError at line 2"),
        ("import os; os._exit(9)", "loading the plugins ended with status 9"),
    ],
)
def test_a_reward_that_cannot_be_imported_is_refused_before_the_queue(load, tmp_path, source, message):
    config = load({"bad.py": source}, reward_funcs=["bad.py:score"])
    with pytest.raises(ConfigError, match=message.format(tmp_path)), frozen(config):
        pass
    assert not list((tmp_path / "run" / "frozen").iterdir())


def test_tools_and_environments_are_copied_and_tried(load, tmp_path):
    files = {"tools.py": "def add(a: int) -> int:\n    'Add.'", "game.py": "class Game:\n    def step(self): ..."}
    with frozen(load(files, reward_funcs=["format"], tools=["tools.py:add"])) as text:
        assert thaw(text).sampling.tools[0].startswith(str(tmp_path / "run" / "frozen"))
    with pytest.raises(ConfigError, match="`reset` and `step`"), frozen(load(files, environment="game.py:Game")):
        pass


@pytest.mark.slow
def test_data_that_the_job_would_not_find_offline_is_refused(load, tmp_path, monkeypatch):
    monkeypatch.setenv("HF_HOME", str(tmp_path / "empty"))
    config = load({}, reward_funcs=["format"], dataset="org/rows")
    with pytest.raises(ConfigError, match="would not find org/rows offline"), frozen(config):
        pass


def test_variables_travel_beside_the_text(load):
    config = load(
        {}, reward_funcs=["format"], slurm={"env": {"KEY": "s3cret"}}, rollout={"slurm": {"env": {"B": "$x"}}}
    )
    with frozen(config) as text:
        assert "s3cret" not in text and thaw(text) == config
    assert POOL_VARIABLES not in os.environ
    with pytest.raises(ConfigError, match="has lost them"):
        thaw(text)
