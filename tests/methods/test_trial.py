"""What `plan` and `submit` refuse of a user's method."""

import subprocess
import sys
from pathlib import Path

import pytest

import hetsuite
from launchers.submit.freeze import frozen, thaw
from suite import recipes
from suite.common.errors import ConfigError
from suite.controller.preflight import load_checked
from suite.controller.trial import try_method
from tests.support import tiny
from tests.support.harness import GRPO, write_config

RECIPE = "def f(run, state):\n for samples in run.rollouts():\n  "
CHOOSE = "class f:\n def choose(self, count, rows): return "
FAULTS = [
    ("policy_loss", "def g(logprobs): ...", "has no function f. It has: g"),
    ("policy_loss", "import missing_module\ndef f(): ...", "cannot load .*ModuleNotFoundError at line 1"),
    ("policy_loss", "def f(log_probs): ...", "takes `log_probs`, but may take only logprobs, entropy"),
    ("policy_loss", "def f(logprobs): return logprobs.mean()", r"returned the shape \(\) for \d+ tokens"),
    ("policy_loss", "def f(old_logprobs, advantages): return old_logprobs * advantages", "without a gradient"),
    ("policy_loss", "def f(logprobs): return logprobs.tolist()", "Return a torch tensor"),
    ("policy_loss", "def f(logprobs, teacher_logprobs): return logprobs - teacher_logprobs", "None for `teacher_l"),
    ("policy_loss", "def f(logprobs, args): return logprobs * args['w']", r"(?s)own.py\", line 1.*KeyError: 'w'"),
    ("advantage_estimator", "def f(rewards): return rewards.flatten()", r"shape \(16,\). Return .* \(4, 4\)"),
    ("advantage_estimator", "def f(lengths): return [[0] * (n + 1) for n in lengths.flat]", "with its `lengths`"),
    ("advantage_estimator", "def f(rewards): return rewards * float('inf') + 1", "not finite"),
    ("advantage_estimator", "def f(rewards, state):\n state[1] = 2\n return rewards", "`state` holds {1: 2}"),
    ("group_filter", "def f(rewards): return rewards > 0", "Return True or False"),
    ("group_filter", "def f(row): return row['level'] > 1", "KeyError: 'level'"),
    ("curriculum", "class f: ...", "has no method `choose`"),
    ("curriculum", CHOOSE + "[0]", "Return 4 row numbers"),
    ("curriculum", CHOOSE + "[len(rows)] * count", "the row number 16, but they go from 0 to 15"),
    ("curriculum", CHOOSE + "range(count)\n def state_dict(self): ...", "only one of `state_dict` and"),
    (
        "curriculum",
        CHOOSE + "range(count)\n s = {1: 2}\n def state_dict(self): return self.s\n"
        " def load_state_dict(self, s): self.s = s",
        "its state {1: 2} came back as {'1': 2}",
    ),
    ("recipe", "def f(run): return 1", "It must `yield`"),
    ("recipe", RECIPE + "continue\n  yield", "ended before step 1"),
    ("recipe", "def f(run): yield {}", "yielded step 1 without a batch"),
    ("recipe", RECIPE + "yield {'a': 'b'}", "A metric is a number"),
    ("recipe", RECIPE + "yield run.critic.values(samples.groups)", "`run.critic`, which this run does not load"),
    ("recipe", RECIPE + "yield run.custom_loss(lambda logprobs: 0)", "top level of a file"),
    ("recipe", RECIPE + "yield run.policy.train_step(samples.groups, run.custom_loss(f), {'w': [1]})", "1 entries for"),
]


@pytest.fixture
def config_with(tmp_path, tiny_model, monkeypatch):
    monkeypatch.setattr(sys, "breakpointhook", sys.breakpointhook)

    def write(key, code, **settings):
        (tmp_path / "own.py").write_text(code)
        settings = GRPO | {"dataset": tiny.write_rows(tmp_path / "rows.jsonl", "grpo")} | settings
        return write_config(tmp_path, tiny_model(), **settings | {key: f"{tmp_path}/own.py:f"})

    return write


def tried(path):
    return try_method(load_checked(path, ())[0])


@pytest.mark.filterwarnings("ignore:invalid value")
@pytest.mark.parametrize(("key", "code", "message"), FAULTS, ids=[fault[2] for fault in FAULTS])
def test_a_fault_is_refused(config_with, key, code, message):
    with pytest.raises(ConfigError, match=message):
        tried(config_with(key, code))


def test_a_loss_that_depends_on_the_packing_gets_a_notice(config_with):
    code = "def f(logprobs, entropy):\n breakpoint()\n return logprobs * entropy / entropy.sum()"
    (notice,) = tried(config_with("policy_loss", code, max_tokens_per_microbatch=999))
    assert "will depend on the layout" in notice


@pytest.mark.parametrize("name", ["sft", "dpo", "kto", "rm", "reranker", "embedding", "grpo", "ppo", "gkd"])
def test_a_built_in_recipe_works_as_a_users(tmp_path, tiny_model, name):
    settings = {"grpo": GRPO, "ppo": GRPO | {"beta": None}, "gkd": {"teacher_model": tiny_model()}}.get(name, {})
    recipe = recipes.TRAIN[name]
    settings = settings | {"recipe": f"{recipe.__module__}:{recipe.__name__}", "based_on": name}
    rows = tiny.write_rows(tmp_path / "rows.jsonl", name)
    settings["val_dataset"] = None if name == "ppo" else rows  # which validates by another function
    assert tried(write_config(tmp_path, tiny_model(), dataset=rows, **settings)) == []


@pytest.mark.slow
def test_plan_and_submit_refuse_it(config_with):
    path = config_with("policy_loss", "def f(logprobs): return logprobs.detach()")
    with pytest.raises(ConfigError, match="without a gradient"):
        hetsuite.plan(path)
    with pytest.raises(ConfigError, match="without a gradient"), frozen(load_checked(path, ())[0]):
        pass


def test_a_job_gets_copies_of_all_hooks(config_with, tmp_path, monkeypatch):
    own = f"{tmp_path}/own.py:f"
    hooks = dict.fromkeys(("advantage_estimator", "policy_loss", "group_filter", "curriculum"), own)
    path = config_with("recipe", "def f(): ...", slurm={"check": False}, plugin_args={"a": {1: 2}}, **hooks)
    config = load_checked(path, ())[0]
    monkeypatch.setenv("HETSUITE_MODULES", "")
    with frozen(config) as text:
        job = thaw(text)
    (tmp_path / "own.py").write_text("edited")
    assert job.method_code.keys() == {"recipe", *hooks} and job.method.plugin_args == config.method.plugin_args
    assert {Path(spec.rpartition(":")[0]).read_text() for spec in job.method_code.values()} == {"def f(): ..."}


def test_the_api_is_imported_when_it_is_used():
    code = "import sys, hetsuite; assert not {'torch', 'numpy', 'pydantic'} & sys.modules.keys()"
    subprocess.run([sys.executable, "-c", code], check=True, timeout=60)
    assert all(getattr(hetsuite, name) for name in hetsuite.__all__) and set(hetsuite.__all__) <= set(dir(hetsuite))
