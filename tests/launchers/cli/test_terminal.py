"""What the commands leave on the terminal and in their caller."""

import os
import subprocess
import sys

import pytest

import hetsuite as api
from suite.common.errors import ConfigError
from suite.common.secrets import HIDDEN, redact
from suite.config.slurm import SlurmSettings
from suite.plugins.loading import load
from tests.support.commands import HETSUITE, hetsuite
from tests.support.harness import ROOT, write_config

REWARD = """
import os
def reward(completion_ids, trainer_state=None, **_):
    print("a reward that talks", flush=True)
    if os.path.exists("run\\x1b[2J/checkpoint-1"):
        raise PermissionError("the judge refused " + os.environ["JUDGE"])
    return [sum(ids) % 7 / 7 for ids in completion_ids]
"""


@pytest.mark.slow
def test_a_run_outlasts_its_reader_and_its_failure_is_told_as_plain_text(tmp_path, tiny_model):
    (tmp_path / "reward.py").write_text(REWARD)
    run, key = tmp_path / "run\x1b[2J", "5e3cr37" * 3
    settings = dict(recipe="grpo", reward_funcs=["reward.py:reward"], reward_workers=1, save_steps=1, async_save=False)
    config = write_config(tmp_path, tiny_model(), output_dir=run, slurm={"env": {"JUDGE": key}}, **settings)
    done = subprocess.run(
        f"{HETSUITE} run {config} | head -1", shell=True, cwd=tmp_path, capture_output=True, text=True
    )
    assert (run / "checkpoint-1").exists() and f"the judge refused {HIDDEN}" in done.stderr, done.stderr

    shown = {name: hetsuite(name, run).stdout for name in ("status", "report", "export")}
    shown["plan"] = hetsuite("plan", config, cwd=tmp_path).stdout
    assert f"PermissionError: the judge refused {HIDDEN}" in shown["status"]
    assert all("run\\x1b[2J" in text and "\x1b" not in text and key not in text for text in shown.values()), shown


def test_a_configs_keys_are_hidden_and_its_other_values_are_not(monkeypatch):
    monkeypatch.setattr("suite.common.secrets._known", set())
    keys = ["plain words", "0123456789abcdef" * 2, "correct-horse", "Zq9" * 8]
    plain = ["/scratch/0123456789abcdef0123/hf", "mlx5_0,mlx5_1", "math-2025-ablations", "expandable_segments:True"]
    variables = dict(zip(("JUDGE_KEY", "JUDGE", "HF_HOME", "A", "B", "C"), keys[:2] + plain, strict=True))
    SlurmSettings(env=variables, setup=[f"export OPENAI_KEY={keys[2]}", f"wandb login {keys[3]}"])
    assert [redact(text) for text in keys + plain] == [HIDDEN] * 4 + plain


def test_plan_leaves_the_callers_environment_alone(tmp_path, tiny_model, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "the caller's")
    before = dict(os.environ)
    api.plan(write_config(tmp_path, tiny_model(), slurm={"env": {"HF_DATASETS_CACHE": "/x", "HF_TOKEN": "the job's"}}))
    assert dict(os.environ) == before


@pytest.mark.parametrize("name", ["suite", "launchers"])
def test_a_users_package_with_one_of_our_names_is_named(tmp_path, name):
    (tmp_path / name).mkdir()
    (tmp_path / name / "__init__.py").touch()
    environment = os.environ | {"PYTHONPATH": str(ROOT)}
    command = [sys.executable, "-c", "import hetsuite"]
    done = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)
    assert f"{tmp_path / name}/__init__.py hides hetsuite's own package `{name}`" in done.stderr

    (tmp_path / f"uses_{name}.py").write_text(f"from {name}.mine import score")
    with pytest.raises(ConfigError, match=f"hetsuite has a package named `{name}`, which hides yours"):
        load("reward_funcs", f"{tmp_path}/uses_{name}.py:score")
