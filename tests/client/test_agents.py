"""Users' own agents, trained through the endpoint."""

import collections
import html
import json
import shutil

import numpy as np
import pytest
import torch

from suite.batch.groups import Branch, Group, branches
from suite.common.errors import ConfigError, RunError
from tests.recipes.test_images import reference
from tests.support import agents, parity, vision
from tests.support.harness import ROOT, layout, read_lines, train
from tests.support.wire import answered, sampler_traffic

AGENT = dict(recipe="grpo", beta=0, reward_funcs=None, global_batch_size=8, max_tokens_per_microbatch=4096)
pytestmark = pytest.mark.slow


def calls_of(traffic):
    """By step and episode, each call as a group of its own."""
    calls = collections.defaultdict(list)
    for _, request, seed, completion in answered(traffic):
        tail = Branch(completion.tokens, np.ones(len(completion.tokens), bool))
        calls[seed[1], seed[3]].append(Group(request.prompt, [tail], images=request.images))
    return calls


def assert_trained_as_called(trace, traffic, model=None):
    """Each sampled token once, and the gradient of the separate calls."""
    calls = calls_of(traffic)

    def separately(model, start, trace, step):
        rewards = torch.tensor([row["reward"] for row in trace.completions if row["step"] == step]).view(-1, 4)
        advantages = ((rewards - rewards.mean(1, keepdim=True)) / (rewards.std(1, keepdim=True) + 1e-4)).flatten()
        losses = []
        for index, tail in enumerate(branches(trace.steps[step - 1][0])):
            sampled = [token for call in calls[step, index] for token in call.branches[0].tokens]
            assert sorted(tail.tokens[tail.scored]) == sorted(sampled)
            own = torch.cat(parity.logprobs(model, calls[step, index], 0.7))
            losses.append(-(own - own.detach()).exp().mean() * advantages[index])
        assert advantages.any()
        return torch.stack(losses).mean()

    parity.assert_matches(trace, separately, model)
    assert max(trace.column("logprob_gap")) < 1e-4


@pytest.mark.parametrize(
    ("family", "ranks"),
    [
        pytest.param("llama", {"report": True}, id="dense"),
        pytest.param("qwen3_5_text", {}, id="hybrid"),
        pytest.param("qwen3_moe", layout(cp=2), id="moe-cp2", marks=pytest.mark.thorough),
    ],
)
def test_an_openai_client_that_compacts_its_history_trains_exactly_what_was_sampled(
    tmp_path, tiny_model, family, ranks
):
    settings = AGENT | dict(agent=f"{agents.__file__}:compacting", max_completion_length=80) | ranks
    with sampler_traffic() as traffic:
        trace = train(tmp_path, tiny_model(family), **settings)
    assert_trained_as_called(trace, traffic)
    assert 3 < trace.column("branches")[0] < 5 and trace.column("reward") == trace.column("rewards/agent")
    first, second, *_ = calls = calls_of(traffic)[1, 0]
    so_far = [*first.prefix, *first.branches[0].tokens]
    assert second.prefix[: len(so_far)].tolist() == so_far == calls[4].prefix[: len(so_far)].tolist()
    (group, *_), _ = trace.steps[0]
    apart = sum(len(call.prefix) + len(call.branches[0].tokens) for call in calls)
    assert len(group.prefix) + len(group.branches[0].tokens) < 0.55 * apart, "the branches share their starts"
    if ranks.get("report"):
        page = html.unescape((trace.config.run.output_dir / "report.html").read_text())
        assert "[branch 3]" in page and "user: go back" in page


def test_an_agent_on_smolagents_trains(tmp_path, tiny_model):
    model = shutil.copytree(tiny_model(num_hidden_layers=1, max_position_embeddings=16384), tmp_path / "model")
    fields = json.loads((model / "tokenizer.json").read_text())
    calls = [("add", {"a": 1, "b": 1})] + [("final_answer", {"answer": f"{'2':{width}}"}) for width in range(1, 9)]
    for letter, (name, arguments) in zip("~^|@$%&+;", calls, strict=True):  # a tenth of its tokens are whole calls
        call = f"<tool_call>{json.dumps({'name': name, 'arguments': arguments})}</tool_call>"
        fields["model"]["vocab"][call] = fields["model"]["vocab"].pop(letter)
    (model / "tokenizer.json").write_text(json.dumps(fields))
    (rows := tmp_path / "sums.jsonl").write_text('{"prompt": "1+1", "answer": "2"}\n')
    settings = dict(agent=f"{ROOT}/configs/agents/with_smolagents.py:solve", max_completion_length=200, train_iters=1)
    with sampler_traffic() as traffic:
        trace = train(tmp_path, model, dataset=rows, **AGENT | settings | {"global_batch_size": 4})
    assert_trained_as_called(trace, traffic)
    assert trace.column("tool_calls")[0] > 0 and trace.column("failed_share") == [0]


@pytest.mark.parametrize("family", ["qwen3_vl"])
def test_the_shipped_agent_passes_a_rows_images_on(tmp_path, family):
    settings = dict(agent=f"{ROOT}/configs/agents/two_tries.py:two_tries", max_completion_length=30, train_iters=1)
    rows = vision.write_rows(tmp_path, "grpo", count=2)
    rows.write_text("".join(json.dumps(row | {"answer": 7}) + "\n" for row in read_lines(rows)))
    rewarded = {"reward_funcs": f"{ROOT}/tests/support/reward.py:varied"}
    with sampler_traffic() as traffic:
        trace = train(
            tmp_path,
            vision.saved(family),
            dataset=rows,
            **AGENT | settings | rewarded,
        )
    assert_trained_as_called(trace, traffic, reference(trace))
    assert any((group.prefix < 0).any() for group in trace.steps[0][0]) and trace.column("branches") == [1]


def rows_of(folder, *prompts):
    (folder / "ways.jsonl").write_text("".join(json.dumps({"prompt": prompt}) + "\n" for prompt in prompts))
    return folder / "ways.jsonl"


def test_an_agent_that_hangs_crashes_or_raises_costs_only_its_episode(tmp_path, tiny_model, caplog):
    ways = ["fine", "hang", "crash", "raise", "silent", "fine"]
    settings = dict(agent=f"{agents.__file__}:unreliable", agent_timeout=4, num_generations=2, global_batch_size=12)
    trace = train(
        tmp_path, tiny_model(), tensors=False, dataset=rows_of(tmp_path, *ways), train_iters=1, **AGENT | settings
    )
    assert [row["reward"] for row in trace.completions[::2]] == [1, None, None, None, None, 1]
    causes = ["no answer within 4 s. If it is slow, raise `agent_timeout`", "died with status 3", "KeyError: 'raise'"]
    for row, cause in zip(trace.completions[2:10:2], [*causes, "it never called the model"], strict=True):
        assert cause in row["failure"] and cause in caplog.text
    assert trace.column("failed_share") == [pytest.approx(2 / 3)] and trace.column("unscored_share") == [
        pytest.approx(2 / 3)
    ]


def test_an_agent_that_always_fails_or_wants_an_unknown_argument_ends_the_run(tmp_path, tiny_model):
    settings = AGENT | dict(agent=f"{agents.__file__}:unreliable", dataset=rows_of(tmp_path, "raise"))
    with pytest.raises(
        RunError, match=r"(?s)failed on the row .*KeyError: 'raise'\nThe last 8 episodes have all failed"
    ):
        train(tmp_path / "fails", tiny_model(), **settings)
    with pytest.raises(ConfigError, match="takes `body`, but an agent gets only base_url"):
        train(tmp_path / "wants", tiny_model(), **settings | dict(agent=f"{agents.__file__}:post"))


def test_a_tree_counts_as_one_sequence_where_prefixes_cannot_be_shared():
    tokens, scored = np.arange(10, 18), np.array([0, 1, 1, 0, 1, 0, 0, 1], bool)
    (whole,) = Group(np.array([1, 2]), [Branch(tokens, scored, forks=((3, 1), (5, -1)))]).unshared().branches
    assert [whole.tokens[path].tolist() for path in whole.paths()] == [
        [1, 2, 10, 11, 12], [1, 2, 10, 11, 13, 14], [1, 2, 15, 16, 17]
    ]  # fmt: skip
    assert whole.tokens[whole.scored].tolist() == tokens[scored].tolist()
