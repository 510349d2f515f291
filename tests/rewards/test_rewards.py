from types import SimpleNamespace

import numpy as np
import pytest

from suite.batch.groups import Example, Group
from suite.common.errors import ConfigError, RunError
from suite.config.rewards import RewardSettings
from suite.rewards.functions import check_reward
from suite.rewards.rows import RewardRows
from suite.rewards.scoring import Attempt, Rewards

PLUGIN = """
import ctypes, os, sys, time

def length(prompts, completions, completion_ids, level, log_metric, **_):
    print("printing is harmless")
    assert completions == ["x", [{"role": "assistant", "content": "yy"}], "z"] and prompts[0] == "text"
    assert level == [1, None, 3]
    log_metric("seen", 3)
    return [len(ids) for ids in completion_ids[:2]] + [None]

async def later(completions):
    return [None, 10, None]

def raises(level, **_): return [1 / (each or 0) for each in level]
def short(**_): return [1.0]
def nothing(**_): pass
def nan(**_): return [0, 0, float("nan")]
def text(**_): return ["1", 0, 0]
def hangs(**_): time.sleep(600)
def exits(level): return [os._exit(7) if each == 3 else 0 for each in level]
def crashes(level): return [ctypes.string_at(0) if each == 3 else 0 for each in level]
def exits_on_many(level): return [0] if len(level) == 1 else os._exit(7)
def quits(level): return [sys.exit(0) if each == 3 else 0 for each in level]
def strings(): return list(__import__("numpy").array(["1", "2", "3"]))
def arrays(): return list(__import__("numpy").ones((3, 2)))
"""
NOTHING = Group(np.zeros(0), [])
EXAMPLES = [
    Example("rows.jsonl:1", NOTHING, prompt="text", columns={"level": 1}),
    Example("rows.jsonl:2", NOTHING, prompt=[{"role": "user", "content": "chat"}]),
    Example("rows.jsonl:3", NOTHING, prompt="text", columns={"level": 3}),
]
ATTEMPTS = list(map(Attempt, EXAMPLES, ["x", "yy", "z"], [[5], [6, 6], [7]]))


class Rows(list):
    """Stands for a data set."""

    @property
    def columns(self):
        return {name for example in self for name in example.columns}


def rows_of(settings, attempts):
    return RewardRows.of(settings, SimpleNamespace(train=Rows(each.example for each in attempts), validation=Rows()))


def attempts_of(*rows, each=1):
    examples = [Example(f"rows:{line}", NOTHING, prompt="p", columns=row) for line, row in enumerate(rows, 1)]
    return [Attempt(example, "6", [5]) for example in examples for _ in range(each)]


def score(folder, *names, source=PLUGIN, attempts=ATTEMPTS, reward_retries=0, **keys):
    (folder / "my rewards.py").write_text(source)
    specs = [name if name in ("accuracy", "format") else f"{folder}/my rewards.py:{name}" for name in names]
    for spec in specs:
        check_reward(spec)
    settings = RewardSettings(reward_funcs=specs, reward_retries=reward_retries, **keys)
    with Rewards(settings, 10, lambda: None) as rewards:
        rewards.expect(rows_of(settings, attempts))
        return rewards.score(attempts, state={"global_step": 4, "max_steps": 8, "training": True})


@pytest.mark.parametrize("workers", [None, 0, 1])
def test_rewards_are_called_as_trl_calls_them_and_none_leaves_a_completion_out(tmp_path, workers):
    scores = score(tmp_path, "length", "later", reward_weights=[1, 0.5], reward_workers=workers)
    np.testing.assert_equal(scores.total, [1, 7, np.nan])
    assert scores.metrics == {
        "reward": (8, 2),
        "unscored_share": (1, 3),
        "rewards/length": (3, 2),
        "rewards/length/seen": (9, 3),
        "rewards/later": (10, 1),
    }


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("raises", "(?s)raises raised an error on the row rows.jsonl:2.*ZeroDivisionError"),
        ("short", "short returned 1 values for 3 completions"),
        ("nothing", "nothing returned None for 3 completions"),
        ("nan", "nan returned nan for the row rows.jsonl:3"),
        ("text", "text returned '1' for the row rows.jsonl:1"),
        ("exits", "exits failed on the row rows.jsonl:3: its process died with status 7"),
        ("crashes", "crashes failed on the row rows.jsonl:3: its process died from SIGSEGV"),
        ("exits_on_many", "failed on the batch that starts with rows.jsonl:1: its process died with status 7"),
        ("quits", "(?s)quits raised an error on the row rows.jsonl:3.*SystemExit: 0"),
        ("strings", "strings returned .*'1'.* for the row rows.jsonl:1"),
        ("arrays", "arrays returned array.* for the row rows.jsonl:1"),
        ("hangs", "hangs was still scoring the rows rows.jsonl:1.*reward_timeout"),
    ],
)
def test_a_faulty_reward_is_named_with_its_row(tmp_path, name, message):
    with pytest.raises(RunError, match=message):
        score(tmp_path, name, reward_timeout=1 if name == "hangs" else 100)


def test_a_class_is_called_as_ms_swift_calls_it(tmp_path):
    source = (
        "class Length:\n"
        "    def __init__(self, args): ...\n"
        "    async def __call__(self, texts, messages):\n"
        "        return [10 * len(text) + len(chat) for text, chat in zip(texts, messages)]\n"
    )
    assert score(tmp_path, "Length", source=source).total.tolist() == [12, 22, 12]


def test_a_reward_that_exits_in_the_controller_is_an_error(tmp_path):
    with pytest.raises(RunError, match="(?s)on the row rows.jsonl:3.*SystemExit: 0"):
        score(tmp_path, "quits", reward_workers=0)


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("def rewards(): ...", "has no function reward. It has: rewards"),
        ("def reward(:", "not valid Python"),
        ("\nimport not_installed\ndef reward(): ...", "ModuleNotFoundError at line 2"),
        ("reward = 3", "is not a function"),
        ("class reward: pass", "is not a function"),
        ("from swift.rewards import ORM\nclass reward(ORM): pass", "Remove the imports from swift"),
    ],
)
def test_a_reward_that_cannot_load_is_a_config_error(tmp_path, source, message):
    with pytest.raises(ConfigError, match=message):
        score(tmp_path, "reward", source=source)


def test_built_in_rewards_get_their_settings_in_their_processes():
    settings = RewardSettings(reward_funcs=["soft_overlong", "format"], soft_cache_length=2)
    with Rewards(settings, 2, lambda: None) as rewards:
        assert rewards.score(ATTEMPTS).total.tolist() == [-0.5, -1, -0.5]


@pytest.mark.parametrize(("failure", "workers"), [("1 / 0", 0), ("1 / 0", 1), ("os._exit(3)", 1)])
def test_a_reward_that_fails_once_is_called_again(tmp_path, caplog, failure, workers):
    source = (
        "import os, pathlib\n"
        "def flaky(completions):\n"
        "    mark = pathlib.Path(__file__).with_suffix('.failed')\n"
        "    if not mark.exists():\n"
        f"        mark.touch(); {failure}\n"
        "    return [1, 2, 3]\n"
    )
    assert score(tmp_path, "flaky", source=source, reward_retries=1, reward_workers=workers).total.tolist() == [1, 2, 3]
    assert "flaky failed" in caplog.text


@pytest.mark.parametrize("workers", [0, 1])
def test_an_argument_that_no_call_would_give_is_refused_at_the_start(tmp_path, workers):
    with pytest.raises(ConfigError, match=r"takes `difficulty`, but a reward gets only .*level"):
        score(tmp_path, "reward", source="def reward(completions, difficulty): ...", reward_workers=workers)


def test_a_reward_sees_the_trainers_state(tmp_path):
    source = "def late(trainer_state): return [trainer_state.global_step / trainer_state.max_steps] * 3"
    assert score(tmp_path, "late", source=source).total.tolist() == [0.5] * 3


VERL = """
def plain(data_source, solution_str, ground_truth, extra_info=None):
    return (ground_truth in solution_str) * extra_info.get("bonus", 1) * (data_source == "sums")

async def detailed(solution_str, ground_truth, method="strict"):
    return {"score": 2.0 * (solution_str == ground_truth), "acc": solution_str == ground_truth, "pred": solution_str}

def batched(data_sources, solution_strs, ground_truths, extra_infos):
    return [given == wanted for given, wanted in zip(solution_strs, ground_truths)]
"""


def test_verls_score_functions_are_called_as_verl_calls_them(tmp_path):
    rows = [
        {"data_source": "sums", "reward_model": {"ground_truth": "6"}, "extra_info": {"bonus": 3}},
        {"data_source": "sums", "reward_model": {"ground_truth": "7"}, "extra_info": None},
    ]
    scores = score(tmp_path, "plain", "detailed", "batched", source=VERL, attempts=attempts_of(*rows), reward_workers=1)
    assert {name: row.tolist() for name, row in scores.by_name.items()} == {
        "plain": [3, 0],
        "detailed": [2, 0],
        "batched": [1, 0],
    }
    assert scores.metrics["rewards/detailed/acc"] == (1, 2)


def test_split_rewards_deals_whole_groups_to_all_processes(tmp_path):
    source = (
        "import os\n"
        "def where(completions, log_metric):\n"
        "    log_metric('size', len(completions))\n"
        "    return [os.getpid()] * len(completions)\n"
    )
    attempts = attempts_of({}, {}, {}, each=2)
    scores = score(tmp_path, "where", source=source, attempts=attempts, reward_workers=2, split_rewards=True)
    first, second = scores.total[[0, 2]]
    assert first != second and scores.total.tolist() == [first, first, second, second, first, first]
    assert scores.metrics["rewards/where/size"] == (4 * 4 + 2 * 2, 6)


def test_a_rows_task_chooses_its_rewards_and_has_its_own_metrics(tmp_path):
    source = "def tests(cases): return [len(each) - 1 for each in cases]"
    attempts = attempts_of(
        {"task": "sums", "answer": 6}, {"task": "code", "cases": "abc"}, {"task": "code", "cases": "a"}
    )
    tasks = {"sums": ["accuracy", "format"], "code": ["tests", "format"]}
    scores = score(tmp_path, "accuracy", "format", "tests", source=source, attempts=attempts, task_rewards=tasks)
    assert scores.total.tolist() == [1, 2, 0]
    assert scores.passed.tolist() == [1, 1, 0]
    assert scores.metrics["tasks/sums/reward"] == scores.metrics["tasks/sums/rewards/accuracy"] == (1, 1)
    assert scores.metrics["tasks/code/reward"] == (2, 2)
    assert "tasks/code/rewards/accuracy" not in scores.metrics


def test_faults_of_tasks_and_answers_show_before_the_run():
    def rows(*columns, **keys):
        return rows_of(RewardSettings(reward_funcs=["accuracy"], **keys), attempts_of(*columns))

    with pytest.raises(ConfigError, match="rows:2 has the task 'code', which `task_rewards` does not list"):
        rows({"task": "sums", "answer": 1}, {"task": "code"}, task_rewards={"sums": "accuracy"})
    with pytest.raises(ConfigError, match="no column `kind`"):
        rows({"answer": 1}, task_column="kind")
    with pytest.raises(ValueError, match="`task_rewards` names acuracy"):
        rows({"answer": 1}, task_rewards={"sums": "acuracy"})
    with pytest.raises(ConfigError, match="needs the right answer"):
        rows({"level": 1})
    (notice,) = rows({"answer": 1}, {"answer": {"tests": []}}).notices
    assert notice.startswith("1 of 2 rows") and "rows:2 has {'tests': []}" in notice
    assert rows({"answer": 1}, {"answer": 0}).notices == ()
    assert rows(*({"answer": 1, "task": f"Add {number} to it"} for number in range(40))).task_column is None
