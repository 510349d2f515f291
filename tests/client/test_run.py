"""A recipe that is not among the built-in ones, on the public verbs alone."""

import numpy as np
import pytest

from tests.support import parity, reward, tiny
from tests.support.harness import GRPO, ROOT, train

EXAMPLE = ROOT / "configs" / "methods" / "rejection_sampling.py"


def rejection_sampling(folder, model, min_reward):
    keys = {"recipe": f"{EXAMPLE}:rejection_sampling", "beta": 0, "plugin_args": {"min_reward": min_reward}}
    rows = tiny.write_rows(folder / "rows.jsonl", "grpo")
    return train(folder, model, dataset=rows, split_dataset_ratio=0.25, **GRPO | keys | {"max_completion_length": 60})


def test_rejection_sampling_trains_and_validates_by_one_page(tmp_path, tiny_model):
    trace = rejection_sampling(tmp_path, tiny_model(), min_reward=0.6)
    parity.assert_matches(trace, parity.sft_loss)
    assert trace.column("lag") == [0, 0] and len(EXAMPLE.read_text().splitlines()) < 40
    assert len(trace.column("eval_method/accepted_share")) == len(trace.column("eval_pass@4")) == 2
    logged = np.array([row["reward"] for row in trace.completions]).reshape(2, 4, 4)
    assert trace.column("reward") == pytest.approx(logged.mean((1, 2)))
    trained = [reward.varied([group.branches[0].tokens.tolist() for group in groups]) for groups, _ in trace.steps]
    assert trained == [best[best >= 0.6].tolist() for best in logged.max(2)]
    assert trace.column("method/accepted_share") == [len(step) / 4 for step in trained]


@pytest.mark.slow
def test_a_step_that_trains_on_nothing_counts_and_changes_no_weight(tmp_path, tiny_model):
    trace = rejection_sampling(tmp_path, tiny_model(), min_reward=2)
    assert trace.column("loss") == [None, None] and trace.checkpoint.name == "checkpoint-2"
    assert parity.largest_difference(*map(parity.read_weights, (trace.checkpoint, tiny_model()))) == 0
