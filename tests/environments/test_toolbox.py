import contextlib
import runpy
import time
from concurrent import futures

import psutil
import pytest
from transformers.utils import get_json_schema

from suite.common.errors import ConfigError, RunError
from suite.config.sampling import SamplingSettings
from suite.environments.calls import ToolCall
from suite.environments.toolbox import EpisodeFailed
from suite.environments.toolkit import check_tools, describe_tools
from tests.support import world
from tests.support.commands import until
from tests.support.harness import ROOT
from tests.support.toolbox import open_toolbox

WORLD = world.__file__
CALCULATOR = ROOT / "configs" / "calculator" / "tools.py"


def toolbox(**keys):
    tools = [f"{WORLD}:{name}" for name in ("add", "act", "meet")]
    return open_toolbox(tools=tools, environment=f"{WORLD}:Counting", **keys)


def texts(reply):
    return [message["content"] for message in reply.messages]


def test_schemas_equal_those_of_transformers():
    calculator = runpy.run_path(str(CALCULATOR))["calculator"]
    ours = describe_tools(SamplingSettings(tools=[f"{CALCULATOR}:calculator", f"{WORLD}:add", f"{WORLD}:act"])).tools
    theirs = [get_json_schema(calculator), get_json_schema(world.add)]
    del theirs[0]["function"]["return"]
    for name, default in (("b", 1), ("unit", "m")):
        theirs[1]["function"]["parameters"]["properties"][name]["default"] = default
    assert ours[:2] == theirs and ours[2]["function"]["parameters"]["required"] == ["how"]
    assert [calculator(text) for text in ("58 * 731", "1/4", "-1.5--2")] == ["42398", "0.25", "0.5"]
    with pytest.raises(ValueError, match="two numbers"):
        calculator("__import__('os')")


@pytest.mark.parametrize(
    ("docstring", "description", "meaning"),
    [
        ("", "", None),
        ("One.\n\nTwo.\n\nExample:\n    f(1)", "One.\n\nTwo.\n\nExample:\n    f(1)", None),
        ("One.\n\nArgs:\n    None at all\n    a (int): It,\n        too.", "One.", "It, too."),
        ("One.\n\nArgs:\n\nReturns:\n    a: Not an argument.", "One.", None),
    ],
)
def test_any_part_of_a_docstring_may_be_missing_or_free_text(tmp_path, docstring, description, meaning):
    (tmp_path / "mine.py").write_text(f"def thing(a):\n    {docstring!r}")
    (schema,) = describe_tools(SamplingSettings(tools=f"{tmp_path}/mine.py:thing")).tools
    assert schema["function"]["description"] == description
    assert schema["function"]["parameters"]["properties"]["a"].get("description") == meaning


def test_every_failure_becomes_a_message_and_later_calls_still_work():
    acts = [ToolCall("act", {"how": how}) for how in ("raise", "crash", "garble")]
    wrong = [ToolCall("add", {"a": "x", "c": 1}), ToolCall("eval"), ToolCall(problem="bad JSON")]
    with toolbox() as box:
        reply = box.call([*acts, *wrong, ToolCall("add", {"a": "2"})], 0).result()
    assert reply.failures == {"raised": 2, "malformed": 3}
    raised, crashed, garbled, arguments, unknown, unparsed, added = texts(reply)
    assert (raised, crashed) == ("Error: KeyError: 'no such thing'", "Error: its process died with status 3")
    assert "a: Input should be a valid integer" in arguments and "c: Unexpected keyword" in arguments
    assert "no tool 'eval'. The tools are: add, act, meet" in unknown and "bad JSON" in unparsed
    assert (garbled, added) == ("?", '{"sum": 3}')


@pytest.mark.parametrize("how", ["hang", "spin", pytest.param("resist", marks=pytest.mark.slow)])
def test_a_tool_that_hangs_times_out(how):
    with toolbox(tool_timeout=4) as box:
        reply = box.call([ToolCall("act", {"how": how}), ToolCall("act", {"how": "fine"})], 0).result()
    assert texts(reply) == ["Error: there was no answer within 4 s", "fine"] and reply.failures == {"timeout": 1}


HANGING_AGENT = """
import os, pathlib, time
if os.path.exists(__file__ + ".slow"):
    time.sleep(2)
def play(prompt):
    pathlib.Path(__file__ + ".pid").write_text(str(os.getpid()))
    time.sleep(prompt)
    return os.getpid()
"""


@pytest.mark.slow
def test_agents_that_hang_cost_no_later_episode_and_leave_no_thread(tmp_path):
    (agent := tmp_path / "mine.py").write_text(HANGING_AGENT)
    with open_toolbox(agent=f"{agent}:play", agent_timeout=2, tool_workers=1) as box:

        def play(seconds, alone=False):
            return box.play_agent({"prompt": seconds}, [], alone)

        first = play(600)
        until((tmp_path / "mine.py.pid").exists)
        (tmp_path / "mine.py.slow").touch()
        time.sleep(1)
        second = play(600)  # it is overdue while the next process loads
        assert first.exception().outcome == "timeout"
        assert play(0).result()[0] and second.exception().outcome == "timeout"

        (tmp_path / "mine.py.slow").unlink()
        assert play(600, alone=True).exception().outcome == "timeout"
        hanging = int((tmp_path / "mine.py.pid").read_text())
        assert play(0, alone=True).result()[0] != hanging
        until(lambda: not psutil.pid_exists(hanging))


def test_a_process_that_dies_while_it_loads_is_started_once_more(tmp_path):
    (tmp_path / "mine.py").write_text(
        "import os, pathlib\n"
        "if not (mark := pathlib.Path(__file__ + '.tried')).exists():\n"
        "    mark.touch()\n"
        "    os._exit(1)\n"
        "def thing(): ...\n"
    )
    assert describe_tools(SamplingSettings(tools=f"{tmp_path}/mine.py:thing")).tools[0]["function"]["name"] == "thing"


def test_a_breakpoint_reaches_the_controller(monkeypatch):
    shown, typed = [], iter(["p how * 2\n", "continue\n"])

    def converse(text):
        shown.append(text)
        return next(typed)

    monkeypatch.setattr("suite.common.debugger.converse", converse)
    with toolbox() as box:
        assert texts(box.call([ToolCall("act", {"how": "pause"})], 0).result()) == ["pause"]
    assert "pausepause" in shown[1]


def test_episodes_call_at_the_same_time_and_closing_ends_what_is_under_way(tmp_path):
    before = set(psutil.Process().children())
    with toolbox(tool_timeout=200, tool_workers=3) as box:
        replies = [box.call([ToolCall("meet", {"folder": str(tmp_path), "count": 3})], 0) for _ in range(3)]
        assert [texts(reply.result()) for reply in replies] == [["met"]] * 3
        hanging = box.call([ToolCall("act", {"how": "resist"})], 0)
    assert set(psutil.Process().children()) <= before
    with contextlib.suppress(futures.CancelledError):
        assert hanging.exception(timeout=60) or hanging.result().failures


def test_environments_keep_their_own_state_through_failures():
    with toolbox(tool_workers=1, tool_timeout=4, reset_retries=0) as box:
        (one, opening), (other, _) = (
            box.reset("", {"answer": "go", "seed": seed, "x": 0}, "a:1").result() for seed in (1, 0)
        )
        assert opening.text.startswith("go")
        replies = [box.step(one, action).result() for action in ("abc", "raise", "hang", "a")]
        assert [(*texts(r), r.reward) for r in replies[::3]] == [("2 left", 0.3), ("1 left", 0.1)]
        assert [r.failures.total() for r in replies] == [0, 1, 1, 0] and not any(r.done for r in replies)
        with pytest.raises(RunError, match=r"failed on the row a:1: `step` returned None. Return \(observation"):
            box.step(one, "forget").result()
        assert "died" in texts(box.step(one, "crash").result())[0]
        lost = box.step(other, "a").result()
        assert lost.done and lost.failures.total() == 1
        with pytest.raises(EpisodeFailed, match=r"(?s)cannot start on the row a:2.*missing 1 required .* 'answer'"):
            box.reset("", {"seed": 0}, "a:2").result()


def test_an_episode_whose_reward_lay_in_its_lost_state_is_left_out(tmp_path):
    (tmp_path / "mine.py").write_text(
        "import os\nclass Shop:\n  def reset(self): self.total = 0\n  def crash(self): os._exit(3)\n"
    )
    with open_toolbox(environment=f"{tmp_path}/mine.py:Shop") as box:
        shop, _ = box.reset("", {}, "a:1").result()
        assert box.outcome(shop).result() == (None, {"total": 0})
        box.call([ToolCall("crash")], 0, shop).result()
        with pytest.raises(EpisodeFailed, match="Shop was lost with its process on the row a:1"):
            box.outcome(shop).result()


@pytest.mark.parametrize(
    ("key", "source", "message"),
    [
        ("tools", "def thingy(): ...", "`tools`: .* has no function thing. It has: thingy"),
        ("tools", "import absent\ndef thing(): ...", "`tools`: cannot load .*ModuleNotFoundError at line 1"),
        ("tools", "def thing(*numbers): ...", r"by name, which `\*numbers` cannot take"),
        ("tools", "import io\ndef thing(file: io.FileIO): ...", "types that JSON has"),
        ("environment", "class thing:\n  def step(self, action): ...", "not a class with the methods `reset` and"),
    ],
)
def test_mistakes_in_the_users_file_are_named(tmp_path, key, source, message):
    (tmp_path / "mine.py").write_text(source)
    settings = SamplingSettings(**{key: f"{tmp_path}/mine.py:thing"})
    with pytest.raises(ConfigError, match=message):
        check_tools(settings)
        describe_tools(settings)
