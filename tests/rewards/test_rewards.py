import json
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import trl.rewards

from suite.batch.groups import Example, Group
from suite.common.errors import ConfigError, RunError
from suite.config.sections import RewardSettings
from suite.rewards.builtin import BUILT_IN, accuracy
from suite.rewards.functions import check_reward
from suite.rewards.scoring import Rewards
from tests.support.harness import SAMPLE_DATA

GSM8K = SAMPLE_DATA / "gsm8k" / "test.jsonl"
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


def score(folder, *names, source=PLUGIN, **settings):
    (folder / "my rewards.py").write_text(source)
    specs = [f"{folder}/my rewards.py:{name}" for name in names]
    for spec in specs:
        check_reward(spec)
    with Rewards(RewardSettings(reward_funcs=specs, **settings), 10, lambda: None) as rewards:
        return rewards.score(EXAMPLES, ["x", "yy", "z"], [[5], [6, 6], [7]])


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


@pytest.mark.parametrize(
    ("reply", "answer", "right"),
    [
        ("So she sold 72 clips.", "48+24 = <<48+24=72>>72\n#### 72", 1),
        ("72 at first, then 73", "#### 72", 0),
        ("It costs $1,080.00.", "#### 1080", 1),
        ("1080", "#### 1,080", 1),
        ("After 3 steps:\n#### 5 clips\n", 5, 1),
        ("#### 1. Add them\n5+3=8\nThe answer is 8.", 8, 1),
        ("#### 1. Add them\n5+3=8\nThe answer is 8.", 1, 0),
        ("<answer>5 + 3 = 8</answer>", 8, 1),
        ("<answer>5 + 3 = 8</answer>", 5, 0),
        ("<answer>1 or 2 or 3</answer>", 1, 0),
        ("<answer>The total is \\boxed{18\\text{ dollars}}</answer>", 18, 1),
        ("\\boxed{2x+1}", 2, 0),
        ("\\boxed{3^2}", 3, 0),
        ("\\boxed{(1,2)}", 1, 0),
        ("\\boxed{2\\sqrt{3}}", 2, 0),
        ("So \\boxed{\\frac{\\sqrt{3}}{2}}", "\\frac{\\sqrt{3}}{2}", 1),
        ("10", "The sum is 10.", 1),
        ("### Step 2\n#### Result\nShe has 5.", 5, 1),
        ("\\boxed{\\frac{1}{2}} of 8", "0.5", 1),
        ("<answer>-3</answer> 4", "-3", 1),
        ("It is 10-3", "-3", 0),
        ("It is -3", "3", 0),
        ("about .5", "0.50", 1),
        ("<think>7</think>No idea.", "7", 0),
        ("<answer> paris </answer>", "Paris", 1),
        ("", "0", 0),
        ("0", 0, 1),
        ("9" * 5000, "9", 0),
        ("4", None, None),
        # An equation is more than its last right side.
        ("\\boxed{p=2, q=9}", "p=5, q=9", 0),
        ("\\boxed{q=9, p=5}", "p=5, q=9", 1),
        ("\\boxed{x=3 \\text{ or } x=9}", "9", 0),
        ("\\boxed{0}", "2x-y+5=0", 0),
        ("\\boxed{x+y=0}", "2x-y+5=0", 0),
        ("\\boxed{y=2x+5}", "2x-y+5=0", 1),
        ("So it is 5.", "x = 5", 1),
        ("<answer>4 pens + 5 pens = 9 pens</answer>", 9, 1),
        # A number inside a fraction, a root or a power is not the answer.
        ("Answer: $\\frac{2}{7}$", "7", 0),
        ("That leaves $\\frac{2}{7}$ of it.", "7", 0),
        ("That leaves $\\frac{2}{7}$ of it.", "\\frac{2}{7}", 1),
        ("It is $\\sqrt{5}$", "5", 0),
        ("It is $2^{5}$", "5", 0),
        ("It is $2^{5}$", "32", 1),
        ("Answer: $1+x$", "1", 0),
        ("Answer: (3, 4)", "4", 0),
        ("It is \N{MINUS SIGN}12", "12", 0),
        ("It is \N{MINUS SIGN}12", "-12", 1),
        ("\\boxed{-12}", "\N{MINUS SIGN}12", 1),
        ("\\boxed{2\\frac{1}{2}}", "10.5", 0),
        ("\\boxed{2\\frac{1}{2}}", "2.5", 1),
        ("It takes $2\\frac{1}{2}$ hours", "2.5", 1),
        ("<think>Perhaps 3, or else 41", "41", 0),
        ("<think>Perhaps \\boxed{41}", "41", 0),
        ("Answer: $\\frac{3}{11}$", "\\frac{3}{11}", 1),
        ("Answer: $\\left( 1, \\frac{\\pi}{3} \\right)$.", "(1,\\frac{\\pi}{3})", 1),
        ("Answer: $x \\in [1, 4]$", "x \\in [1,4]", 1),
        ("Not A.\n**Final answer:** B", "B", 1),
        ("Answer: B", "D", 0),
        ("Answer: \\(\\text{Mara}\\)", "\\text{Mara}", 1),
        ("Answer: with 3 bags, she has 41 km/h", 41, 1),
        ("Answer: **$1,041.50**", 1041.5, 1),
        ("Answer: 41 (approx.)", 41, 1),
        ("\\boxed{0.00007}", 7e-05, 1),
        ("\\boxed{7 \\times 10^{-9}}", 7e-09, 1),
        ("\\boxed{8 \\times 10^{-9}}", 7e-09, 0),
        ("\\boxed{0.000000008}", "7 \\cdot 10^{-9}", 0),
        ("\\boxed{4.5 \\times 10^{33}}", "4.5e33", 1),
        ("<answer>Mumbai</answer>", ["Bombay", "Mumbai"], 1),
        ("<answer>Pune</answer>", ["Bombay", "Mumbai"], 0),
        ("\\boxed{0.5}", ["\\frac{1}{2}"], 1),
        ("<answer>[1, 2]</answer>", [1, 2], 1),
        ("<answer>Lemon</answer>", "Melon", 0),
        ("<answer>dog</answer>", "god", 0),
        ("\\boxed{2e+1}", "1+2e", 1),
        ("4", [], None),
    ],
    ids=lambda value: str(value)[:20],
)
def test_accuracy(reply, answer, right):
    assert accuracy({}, [reply], answer=[answer]) == accuracy({}, [[{"content": reply}]], Solution=[answer]) == [right]


@pytest.mark.skipif(not GSM8K.exists(), reason="GSM8K is not beside the checkout")
def test_accuracy_reads_every_gsm8k_answer():
    answers = [json.loads(line)["answer"] for line in GSM8K.read_text().splitlines()]
    finals = [int(answer.rpartition("#### ")[2].replace(",", "")) for answer in answers]
    assert set(accuracy({}, [f"The answer is {final}." for final in finals], answer=answers)) == {1}
    assert set(accuracy({}, [f"The answer is {final + 1}." for final in finals], answer=answers)) == {0}
    written = [answer.rpartition("#### ")[2] for answer in answers]
    others = [next(w for w in written[i:] + written if int(w.replace(",", "")) != f) for i, f in enumerate(finals)]
    for form in ("So \\boxed{%s}.", "Answer: %s", "Answer: $%s$", "Thus:\n#### %s"):
        assert set(accuracy({}, [form % own for own in written], answer=answers)) == {1}
        assert set(accuracy({}, [form % other for other in others], answer=answers)) == {0}


@pytest.mark.parametrize(
    ("reply", "answer", "right"),
    [
        ("so $\\boxed{\\frac{\\sqrt{2}}{2}}$", "\\frac{1}{\\sqrt{2}}", 1),
        ("\\boxed{\\sqrt{4}}", "2", 1),
        ("\\boxed{3^2}", "9", 1),
        ("\\boxed{\\sqrt{4}}", "4", 0),
        ("\\boxed{1 + x}", "It is \\boxed{x+1}.", 1),
        ("\\boxed{x - 1}", "x+1", 0),
    ],
)
def test_accuracy_does_algebra_with_math_verify(reply, answer, right):
    with ThreadPoolExecutor(1) as thread:  # where the library sets no time limit
        assert thread.submit(accuracy, {}, [reply], answer=[answer]).result() == [right]


def test_the_other_built_in_rewards():
    def rewards(name, **keywords):
        return BUILT_IN[name](RewardSettings(soft_cache_length=4).builtin_options(12), **keywords)

    good = "<think>a\nb</think>\n<answer>c</answer>"
    assert rewards("format", completions=[good, good + "!", good + good, "<answer>c</answer>"]) == [1, 0, 0, 0]
    assert rewards("repetition", completions=["a b c A b c a", "a b c d", "a"]) == pytest.approx([-2 / 5, 0, 0])
    ids = [[0] * length for length in range(1, 15)]
    assert rewards("soft_overlong", completion_ids=ids) == trl.rewards.get_soft_overlong_punishment(12, 4)(ids)
    lengths = [[0] * length for length in (0, 6, 12, 0, 4, 12)]
    found = rewards("cosine", completions=["1"] * 3 + ["2"] * 3, completion_ids=lengths, answer=["1"] * 6)
    assert found == pytest.approx([1, 0.75, 0.5, -0.5, -0.375, 0])


def test_built_in_rewards_get_their_settings_in_their_processes():
    settings = RewardSettings(reward_funcs=["soft_overlong", "format"], soft_cache_length=2)
    with Rewards(settings, 2, lambda: None) as rewards:
        assert rewards.score(EXAMPLES, ["x", "yy", "z"], [[5], [6, 6], [7]]).total.tolist() == [-0.5, -1, -0.5]
