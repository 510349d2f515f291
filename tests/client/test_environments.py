"""Environments with tools of their own, several kinds of them, and many live at once."""

import json
import socket
import subprocess
import sys

import pytest

from suite.common.errors import ConfigError
from suite.config.sampling import SamplingSettings
from suite.environments.toolkit import describe_tools
from tests.client.test_episodes import assert_trained_as_sampled, caller, policy_gradient  # noqa: F401 - a fixture
from tests.support import agents, parity
from tests.support.commands import until
from tests.support.harness import ROOT, train
from tests.support.wire import sampler_traffic

PLAIN = dict(recipe="grpo", beta=0, reward_funcs=None, train_iters=1, max_tokens_per_microbatch=8192)


def write(folder, rows):
    (folder / "own.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    return folder / "own.jsonl"


def test_public_methods_are_tools_but_the_helpers_of_a_class_with_step_are_not():
    from transformers.utils import get_json_schema

    specs = {name: f"{agents.__file__}:{name}" for name in ("Tally", "Echo")}
    kinds = describe_tools(SamplingSettings(environment=specs)).environments
    theirs = get_json_schema(agents.Tally().add)
    del theirs["function"]["return"]
    assert kinds["Tally"].tools == [theirs] and [each["function"]["name"] for each in kinds["Echo"].tools] == ["act"]


@pytest.mark.slow
def test_a_row_chooses_its_environment_whose_tools_reach_its_state(tmp_path, caller):  # noqa: F811
    rows = write(tmp_path, [{"prompt": "go", "environment": name} for name in ("tally", "echo", "tally", "tally")])
    specs = {name: f"{agents.__file__}:{name.title()}" for name in ("tally", "echo")}
    settings = dict(environment=specs, max_turns=4, max_completion_length=400, reward_funcs=f"{agents.__file__}:totals")
    with sampler_traffic() as traffic:
        trace = train(tmp_path, caller, dataset=rows, reward_weights=[0, 1], **PLAIN | settings)
    assert_trained_as_sampled(trace, traffic)
    parity.assert_matches(trace, policy_gradient)
    totals = []
    for row in trace.completions[:4] + trace.completions[8:]:
        results = [
            int(each["content"]) for each in row["messages"] if each["role"] == "tool" and each["content"].isdigit()
        ]
        assert results == sorted(results) and row["reward"] == pytest.approx(max(results, default=0) / 10)
        totals.append(results)
    assert max(map(len, totals)) > 1
    assert trace.column("rewards/totals") == [pytest.approx((sum(max(each, default=0) for each in totals) - 4) / 16)]
    with pytest.raises(ConfigError, match="own.jsonl:2 has the environment 'echo'. Give it one of tally"):
        train(tmp_path / "few", caller, dataset=rows, **PLAIN | settings | {"environment": {"tally": specs["tally"]}})


@pytest.mark.slow
def test_512_async_episodes_wait_at_once(tmp_path, tiny_model):
    rows = write(tmp_path, [{"prompt": "a", "folder": str(tmp_path), "count": 512}] * 8)
    settings = dict(environment=f"{agents.__file__}:Meeting", global_batch_size=512, num_generations=64, tool_workers=2)
    trace = train(tmp_path, tiny_model(), tensors=False, dataset=rows, max_completion_length=1, **PLAIN | settings)
    assert trace.column("reward") == [1]


@pytest.mark.slow
def test_live_episodes_are_bounded_and_one_that_cannot_start_is_left_out(tmp_path, tiny_model):
    rows = [{"prompt": prompt, "folder": str(tmp_path), "seconds": 0.05} for prompt in ("a", "broken", "b", "c")]
    settings = dict(
        environment=f"{agents.__file__}:Sleeper", max_concurrent_episodes=3, reset_retries=1, tool_workers=1
    )
    trace = train(tmp_path, tiny_model("qwen3_moe"), dataset=write(tmp_path, rows), **PLAIN | settings)
    live = [row["reward"] for row in trace.completions]
    assert live[4:8] == [None] * 4 and max(live[:4] + live[8:]) == 3 and not list(tmp_path.glob("live-*"))
    assert trace.column("failed_share") == [0.25] and "ConnectionError: no session" in trace.completions[4]["failure"]


@pytest.mark.slow
def test_a_batch_of_64_completes_against_an_openenv_server_with_8_sessions(tmp_path, tiny_model, monkeypatch):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    monkeypatch.setenv("OPENENV_URL", f"http://127.0.0.1:{port}")
    monkeypatch.setenv("GRADIO_ANALYTICS_ENABLED", "False")
    settings = dict(
        environment=f"{ROOT}/configs/served/client.py:Session", dataset=ROOT / "configs/served/games.jsonl",
        max_concurrent_episodes=8, max_turns=3, global_batch_size=64, max_completion_length=90,
    )  # fmt: skip

    def listens():
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", port)) == 0

    with subprocess.Popen([sys.executable, ROOT / "configs/served/server.py", str(port)]) as server:
        try:
            until(listens, 120)
            trace = train(tmp_path, tiny_model(), tensors=False, **PLAIN | settings)
        finally:
            server.kill()
    assert len(trace.completions) == 64 and trace.column("failed_share") == trace.column("tool_errors") == [0]
    assert any("Higher." in row["completion"] for row in trace.completions)


@pytest.mark.slow
def test_reasoning_gym_makes_and_scores_the_tasks():
    import runpy

    environment = runpy.run_path(str(ROOT / "configs/gym/sums.py"))["Sums"]()
    first, sign, second = environment.reset(seed=5, terms=2).rpartition(":")[2].split()[:3]
    answer = int(first) + int(f"{sign}{second}")
    assert [environment.step(text)[1] for text in (f" {answer}\n", "no")] == [1, 0]
