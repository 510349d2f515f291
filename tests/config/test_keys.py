"""The marks on the keys, and their reference.

released.json was written by commit d8bdb8e: its lists of keys, and for a config of each recipe the experiment's record
and the JSON that a queued job gets. Never write it anew. Keys added since are left out of each comparison.
"""

import copy
import json
import runpy
from pathlib import Path

import pytest

from launchers.submit.freeze import thaw
from suite.common.errors import ConfigError
from suite.config.data import DataSettings
from suite.config.document import Document
from suite.config.experiment import check_same, experiment
from suite.config.load import from_document, sections_of
from suite.config.online import RECIPES
from suite.config.settings import Mark, Settings

ROOT = Path(__file__).parents[2]
RELEASED = json.loads(Path(__file__).with_name("released.json").read_text())
RUNS = RELEASED["runs"]
SECTIONS = {section for recipe in RECIPES.values() for section in sections_of(recipe).values()}


def load(recipe, **changes):
    return from_document(Document("job.yaml", copy.deepcopy(RUNS[recipe]["file"]) | changes))


def released(keys):
    return sorted(set(keys) & set(RELEASED["keys"]))


def marked(*marks):
    return released(key for section in SECTIONS for key in section.keys_marked(*marks))


def test_the_marks_give_the_released_lists():
    assert released(key for section in SECTIONS for key in section.model_fields) == RELEASED["keys"]
    assert marked(Mark.MAY_CHANGE, Mark.COMPARED_WHEN_KNOWN) == RELEASED["may_change"]
    code = released(key for section in SECTIONS for key in section.code_keys())
    assert code == ["advantage_estimator", *RELEASED["code"]]  # which took only built-in names then
    assert marked(Mark.NAMES_FILE) == ["chat_template"]


def test_the_token_cache_has_the_released_keys_in_their_order():
    hashed = load("sft").data.model_dump(exclude=DataSettings.keys_marked(Mark.NOT_IN_CACHE_KEY))
    assert [key for key in hashed if key in RELEASED["keys"]] == RELEASED["in_cache_key"]


@pytest.mark.parametrize("recipe", RUNS)
def test_a_released_record_is_the_same_experiment(recipe):
    config, stored = load(recipe), RUNS[recipe]["experiment"]
    now = experiment(config)
    assert released(now) == sorted(stored)
    # That commit took this recipe's system prompt for a path, and recorded only its end.
    assert [key for key in stored if stored[key] != now[key]] == (["system"] if recipe == "sft" else [])
    check_same(config, stored, now)


def test_users_files_may_move():
    moved = load(
        "grpo",
        reward_funcs=["accuracy", "/moved/rewards.py:short", "package.rewards:long"],
        tools="/moved/tools.py:add",
        environment="/moved/game.py:Game",
        chat_template="/moved/chat.jinja",
    )
    check_same(moved, RUNS["grpo"]["experiment"], experiment(moved))


@pytest.mark.parametrize(
    ("recipe", "key", "value"),
    [
        ("grpo", "tools", "/project/others.py:add"),
        ("grpo", "environment", "/project/game.py:Other"),
        ("grpo", "chat_template", "/project/other.jinja"),
        ("grpo", "seed", 1),
        ("sft", "system", "/no_think Write src/other.py"),
    ],
)
def test_another_value_is_another_experiment(recipe, key, value):
    config = load(recipe, **{key: value})
    with pytest.raises(ConfigError, match=f"`{key}` was"):
        check_same(config, RUNS[recipe]["experiment"], experiment(config))


def test_the_code_of_a_run_is_listed_by_its_kind():
    assert sorted(load("grpo").plugins) == [
        ("environment", "/project/game.py:Game"),
        ("reward", "/project/rewards.py:short"),
        ("reward", "package.rewards:long"),
        ("tool", "/project/tools.py:add"),
    ]


@pytest.mark.parametrize("recipe", ["grpo", "ppo", "dpo"])
def test_a_job_that_the_release_queued_still_loads(recipe, monkeypatch):
    monkeypatch.setattr("os.environ", {})
    text = json.dumps({"format_version": 1, "modules": "/project", "config": RUNS[recipe]["frozen"]})
    assert thaw(text).model_dump() == load(recipe).model_dump()


@pytest.fixture(scope="module")
def tool():
    return runpy.run_path(str(ROOT / "tools" / "keys"))


def test_the_reference_is_current_and_has_every_key(tool):
    page = (ROOT / "docs" / "keys.md").read_text(encoding="utf-8")
    assert page == tool["page"](), "run tools/keys"
    keys = {key for section in SECTIONS for key in section.model_fields} - {"recipe"}
    assert not [key for key in keys if f"\n| `{key}` | " not in page]


class Undescribed(Settings):
    first: int = 1  # Beside it.
    second: int = 2
    """Under it."""
    third: int = 3


def test_a_key_needs_a_description(tool):
    with pytest.raises(SystemExit, match="third"):
        tool["descriptions"](Undescribed)
