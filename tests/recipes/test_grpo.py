import numpy as np
import pytest
import torch

from suite.batch.groups import branches
from tests.support import parity, tiny
from tests.support.harness import layout, train


@pytest.mark.parametrize("strict", [False, pytest.param(True, marks=pytest.mark.thorough)], ids=["plain", "strict"])
def test_placement_changes_no_sample_and_the_sampler_follows_the_trainer(tmp_path, tiny_model, strict):
    common = dict(recipe="grpo", train_iters=4)
    together = train(tmp_path / "together", tiny_model(), strict, **common)
    apart = train(tmp_path / "apart", tiny_model(), strict, **common | layout(dp=2) | {"rollout": {"gpus": 2}})
    assert together.completions == apart.completions
    assert together.column("loss") == pytest.approx(apart.column("loss"), abs=1e-5)
    for trace in (together, apart):
        assert trace.column("kl")[-1] > 0.01, "the weights must have moved"
        assert max(trace.column("logprob_gap")) < 1e-4 and trace.column("lag") == [0] * 4
    assert sum(event["moment"] == "after policy" for event in together.events()) == 4, "no old-policy pass"


@pytest.mark.slow
def test_replicas_that_share_one_prompt_sample_differently(tmp_path, tiny_model):
    common = dict(recipe="grpo", global_batch_size=4, temperature=1, train_iters=1)
    shared = train(tmp_path / "two", tiny_model(), rollout={"gpus": 2}, **common).completions
    assert len({row["completion"] for row in shared}) == 4
    assert shared == train(tmp_path / "one", tiny_model(), **common).completions


def test_sampled_ids_are_trained_unchanged_and_the_metrics_describe_them(tmp_path, tiny_model):
    trace = train(tmp_path, tiny_model(), recipe="grpo", train_iters=1, global_batch_size=64, num_generations=8, beta=0)
    (row,), groups, tokenizer = trace.rows, trace.steps[0][0], tiny.tokenizer()
    ids = [branch.tokens.tolist() for branch in branches(groups)]
    assert any(tokenizer.encode(tokenizer.decode(each)) != each for each in ids), "tokenising again would differ"
    assert row["logprob_gap"] < 1e-4

    model = parity.load(tiny_model())
    logits = torch.cat([model(ids[None]).logits[0, :-1][scored[1:]] for ids, scored in parity.sequences(groups)])
    assert row["entropy"] == pytest.approx(
        torch.distributions.Categorical(logits=logits / 0.7).entropy().mean().item(), abs=1e-5
    )
    assert (row["tokens"], row["completion_length"]) == (sum(map(len, ids)), np.mean(list(map(len, ids))))
    assert row["truncated_share"] == np.mean([each[-1] not in (2, *range(39, 51)) for each in ids])
    assert (
        row["reward"] == row["rewards/varied"] == pytest.approx(np.mean([each["reward"] for each in trace.completions]))
    )
    assert row["kl"] is None and "reference weights" not in trace.events()[-1]["parts"]
