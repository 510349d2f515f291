"""Whole runs of several turns, and the handing of prompts to replicas."""

import collections
import json
import shutil

import numpy as np
import pytest
import torch

from suite.batch.groups import branches
from suite.rpc.messages import Generate
from tests.support import parity, tiny, world
from tests.support.harness import train
from tests.support.wire import answered, sampler_traffic

ADD = '<tool_call>{"name": "add", "arguments": {"a": %d}}</tool_call>'
CALLS = [*(ADD % a for a in range(9)), '<tool_call>{"name": "act", "arguments": {"how": "raise"}}</tool_call>']
CALLS += ["<tool_call>add(1)</tool_call>", '<tool_call>{"name": "rm"}</tool_call>']
TOOLS = dict(tools=[f"{world.__file__}:{name}" for name in ("add", "act")], tool_workers=2)
ENVIRONMENT = dict(environment=f"{world.__file__}:Counting", tool_workers=2)


@pytest.fixture(scope="module")
def caller(tmp_path_factory, tiny_model):
    """A random model, an eighth of whose tokens are whole calls. Tokenising their text again would split them."""
    folder = tmp_path_factory.mktemp("caller") / "model"
    shutil.copytree(tiny_model(num_hidden_layers=2, max_position_embeddings=2048), folder)
    fields = json.loads((folder / "tokenizer.json").read_text())
    for letter, call in zip("NOPQRSUVWXZ~", CALLS, strict=True):
        fields["model"]["vocab"][call] = fields["model"]["vocab"].pop(letter)
    (folder / "tokenizer.json").write_text(json.dumps(fields))
    return folder


def sampled_turns(calls):
    """From the wire: each episode's (prompt, sampled tokens) for every turn, by its step and index."""
    turns = collections.defaultdict(list)
    for _, request, seed, completion in answered(calls):
        turns[seed[1], seed[3]].append((request.prompt.tolist(), completion.tokens.tolist()))
    return turns


def assert_trained_as_sampled(trace, calls):
    turns = sampled_turns(calls)
    for step, (groups, _) in enumerate(trace.steps, 1):
        for index, (ids, scored) in enumerate(parity.sequences(groups)):
            wanted = torch.zeros_like(scored)
            for prompt, tokens in turns[step, index]:
                assert ids[: len(prompt) + len(tokens)].tolist() == prompt + tokens
                wanted[len(prompt) : len(prompt) + len(tokens)] = True
            assert torch.equal(scored, wanted) and scored[-1]
    assert min(trace.column("turns")) > 1.2 and max(trace.column("logprob_gap")) < 1e-4


def policy_gradient(model, start, trace, step):
    rewards = torch.tensor([row["reward"] for row in trace.completions if row["step"] == step]).view(-1, 4)
    advantages = ((rewards - rewards.mean(1, keepdim=True)) / (rewards.std(1, keepdim=True) + 1e-4)).flatten()
    logprobs = parity.logprobs(model, trace.steps[step - 1][0], 0.7)
    return torch.stack(
        [-(own - own.detach()).exp().mean() * a for own, a in zip(logprobs, advantages, strict=True)]
    ).mean()


def test_with_tools_the_trained_tokens_are_exactly_the_sampled_ones(tmp_path, caller):
    settings = dict(recipe="grpo", beta=0, max_turns=3, max_completion_length=220, max_tokens_per_microbatch=4096)
    with sampler_traffic() as calls:
        trace = train(tmp_path, caller, **settings | TOOLS)
    assert_trained_as_sampled(trace, calls)
    parity.assert_matches(trace, policy_gradient)
    assert max(len(tail.tokens) for groups, _ in trace.steps for tail in branches(groups)) <= 220

    rows = trace.completions
    assert all(row["messages"][-1]["role"] == "assistant" for row in rows)
    pairs = [pair for row in rows for pair in zip(row["messages"], row["messages"][1:], strict=False)]
    asked = [(turn["tool_calls"][0]["function"], reply) for turn, reply in pairs if "tool_calls" in turn]
    sums = [(call["arguments"]["a"] + 1, reply["content"]) for call, reply in asked if call["name"] == "add"]
    assert sums and all(json.loads(text) == {"sum": total} for total, text in sums)
    assert any('<|im_start|>u:<tool_response>\n{"sum": ' in row["completion"] for row in rows)
    errors = [reply["content"] for _, reply in pairs if reply["role"] == "tool" and reply["content"][:6] == "Error:"]
    counted = {name: 16 * sum(trace.column(name)) for name in ("tool_errors", "malformed_calls", "max_turns_share")}
    assert counted["tool_errors"] >= len(errors) > 0 and counted["malformed_calls"] > 0
    assert max(sum(m["role"] == "assistant" for m in row["messages"]) for row in rows) == 3


def test_an_environment_with_experts_and_two_replicas(tmp_path, tiny_model):
    settings = dict(
        recipe="grpo", beta=0, reward_funcs=None, max_turns=2, max_completion_length=70, rollout={"gpus": 2}
    )
    with sampler_traffic() as calls:
        trace = train(tmp_path, tiny_model("qwen3_moe"), **settings | ENVIRONMENT)
    assert_trained_as_sampled(trace, calls)
    parity.assert_matches(trace, policy_gradient)
    tails = [tail for groups, _ in trace.steps for tail in branches(groups)]
    assert all(len(tail.experts) == len(tail.tokens) - 1 for tail in tails)
    assert any(not tail.scored[0] for tail in tails), "some episodes opened differently"
    assert trace.column("reward") == trace.column("rewards/environment") and sum(trace.column("max_turns_share")) > 0
    assert max(trace.column("turns")) <= 2
    for row in trace.completions:
        said = [message["content"] for message in row["messages"] if message["role"] == "assistant"]
        assert row["reward"] == pytest.approx(sum(map(len, said)) / 10)


def test_a_reply_beyond_the_models_positions_ends_the_episode_as_cut_off(tmp_path, tiny_model):
    settings = dict(recipe="grpo", beta=0, train_iters=1, max_length=99, max_completion_length=70)
    trace = train(tmp_path, tiny_model(max_position_embeddings=24), tensors=False, **settings | ENVIRONMENT)
    assert (trace.column("turns"), trace.column("truncated_share")) == ([1], [1])


@pytest.mark.slow
def test_ppo_plays_episodes_for_a_reward_model_a_step_ahead(tmp_path, tiny_model):
    judge = train(tmp_path / "rm", tiny_model(), tensors=False, recipe="rm", train_iters=1).checkpoint
    settings = dict(
        recipe="ppo", reward_model=judge, max_completion_length=70, num_ppo_epochs=1, max_lag=1, rollout={"gpus": 1}
    )
    trace = train(tmp_path, tiny_model(), tensors=False, reward_weights=[0, 1, 2], **settings | ENVIRONMENT)
    parts = [np.array(trace.column(f"rewards/{name}")) for name in ("environment", "reward_model")]
    assert trace.column("reward") == pytest.approx(parts[0] + 2 * parts[1]) and trace.column("lag") == [0, 1]
    assert trace.column("logprob_gap")[0] < 1e-4 and min(trace.column("turns")) > 1


@pytest.mark.slow
def test_prompts_go_to_replicas_as_they_have_room(tmp_path, tiny_model):
    rows = tiny.write_rows(tmp_path / "rows.jsonl", "grpo")
    common = dict(recipe="grpo", dataset=rows, beta=0, train_iters=1, global_batch_size=48, max_completion_length=40)
    with sampler_traffic() as calls:
        alone = train(tmp_path / "one", tiny_model(), tensors=False, **common)
    assert [len(each.requests) for _, each in calls if isinstance(each, Generate) and each.requests] == [12]

    apart = dict(rollout={"gpus": 2}, max_cache_tokens=300, max_lag=1)
    with sampler_traffic() as calls:
        two = train(tmp_path / "two", tiny_model(), tensors=False, **apart | common)
    assert two.completions == alone.completions
    running, joined = collections.Counter(), 0
    for rank, each in calls:
        if isinstance(each, Generate):
            assert sum(request.cache_tokens for request in each.requests[:-1]) < 300
            joined += bool(each.requests) and running[rank] > 0
            running[rank] += len(each.requests)
        else:
            running[rank] -= len(each.results)
    assert joined, "some prompt joined a replica that was still sampling"
