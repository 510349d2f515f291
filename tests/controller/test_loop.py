import json
import math

import pytest
import torch

from suite.common.errors import ConfigError, RunError
from tests.support import parity, tiny
from tests.support.harness import layout, train


@pytest.mark.parametrize("settings", [{}, pytest.param(layout(pp=2, vpp=2, dp=2), marks=pytest.mark.slow)])
@pytest.mark.parametrize("count", [3, 9])
def test_validation_counts_every_row_once(tmp_path, tiny_model, settings, count):
    rows = tiny.write_rows(tmp_path / "validation.jsonl", "sft", count, seed=1)
    trace = train(tmp_path / "a", tiny_model(), val_dataset=rows, global_batch_size=4, train_iters=1, **settings)
    whole = train(tmp_path / "b", tiny_model(), dataset=rows, global_batch_size=count, train_iters=1).steps[0][0]
    scored = torch.cat(parity.logprobs(parity.load(tiny_model()), whole))
    first = trace.rows[0]
    assert (first["step"], first["eval_tokens"]) == (0, len(scored))
    assert first["eval_loss"] == pytest.approx(-scored.mean().item(), abs=1e-5)


def test_the_best_checkpoint_is_never_pruned(tmp_path, tiny_model):
    """Training on random text lowers the validation loss, so asking for the highest makes the first the best."""
    settings = dict(train_iters=4, save_steps=1, save_total_limit=2, split_dataset_ratio=0.25, no_save_optim=True)
    trace = train(tmp_path, tiny_model(), metric_for_best_model="eval_loss", greater_is_better=True, **settings)
    run, losses, last = tmp_path / "run", trace.column("eval_loss"), trace.rows[-1]
    assert losses[1] == max(losses[1:])
    assert sorted(path.name for path in run.glob("*checkpoint*")) == ["checkpoint-1", "checkpoint-4"]
    assert (last["best_model_checkpoint"], last["best_metric"]) == (str(run / "checkpoint-1"), losses[1])
    assert last["last_model_checkpoint"] == str(run / "checkpoint-4")
    assert not (run / "checkpoint-4" / "optimizer").exists()


def test_epochs_and_intervals(tmp_path, tiny_model):
    rows = tiny.write_rows(tmp_path / "ten.jsonl", "sft", 10)
    settings = dict(
        train_iters=None, num_train_epochs=2.5, save_strategy="epoch", eval_steps=2, eval_iters=1, logging_steps=4
    )
    trace = train(tmp_path, tiny_model(), dataset=rows, val_dataset=rows, global_batch_size=4, **settings)
    assert [len(groups) for groups, _ in trace.steps] == [4] * 6 + [1]
    assert [row["step"] for row in trace.rows if "save_time" in row] == [3, 5, 7]
    assert [row["step"] for row in trace.rows if "loss" in row] == [1, 3, 4, 5, 7]
    assert [row["step"] for row in trace.rows if "eval_loss" in row] == [0, 2, 3, 4, 5, 6, 7]
    assert set(trace.column("eval_tokens")) == {trace.column("tokens")[0]}  # one batch


def test_an_unknown_best_metric_is_refused_before_training(tmp_path, tiny_model):
    with pytest.raises(ConfigError, match="`metric_for_best_model: mrr`.*Choose from loss"):
        train(tmp_path, tiny_model(), split_dataset_ratio=0.25, metric_for_best_model="mrr")


@pytest.mark.parametrize(
    ("settings", "shares"),
    [
        (
            dict(lr_decay_style="cosine", lr_warmup_iters=2),
            [0, 0.5, 1, (1 + math.cos(math.pi / 3)) / 2, (1 + math.cos(2 * math.pi / 3)) / 2],
        ),
        (dict(lr_decay_style="linear", lr_warmup_fraction=0.2, min_lr=0.002), [0, 1, 0.8, 0.6, 0.4]),
        (dict(lr_decay_style="WSD", lr_wsd_decay_iters=2, lr_wsd_decay_style="linear"), [1, 1, 1, 1, 0.5]),
        (dict(lr_decay_style="cosine", lr_warmup_iters=10), [0, 0.1, 0.2, 0.3, 0.4]),
    ],
)
def test_learning_rate_schedules(tmp_path, tiny_model, settings, shares):
    trace = train(tmp_path, tiny_model(), tensors=False, train_iters=5, global_batch_size=1, **settings)
    assert trace.column("lr") == pytest.approx([0.01 * share for share in shares])


def test_gradients_that_are_not_finite_are_never_applied(tmp_path):
    model = parity.load(tiny.save_model(tmp_path / "model"))
    model.model.norm.weight.data[0] = 3e38
    model.save_pretrained(tmp_path / "model")
    with pytest.raises(RunError, match="5 gradients in a row were not finite"):
        train(tmp_path, tmp_path / "model", train_iters=9, save_steps=4)
    assert parity.largest_difference(parity.read_weights(tmp_path / "run" / "checkpoint-4"), parity.stored(model)) == 0
    rows = map(json.loads, (tmp_path / "run" / "logging.jsonl").read_text().splitlines())
    assert [(row["grad_norm"], row["skipped_steps"]) for row in rows] == [(None, count) for count in range(1, 6)]


def test_scores_on_other_validation_rows_are_not_compared(tmp_path, tiny_model):
    rows, harder = (tiny.write_rows(tmp_path / f"{seed}.jsonl", "sft", seed=seed) for seed in (0, 1))
    first = train(tmp_path, tiny_model(), dataset=rows, val_dataset=rows).rows[-1]["best_metric"]
    last = train(tmp_path, tiny_model(), dataset=rows, val_dataset=harder, train_iters=3, lr_decay_iters=3).rows[-1]
    assert last["best_metric"] == last["eval_loss"] > first


def test_rewards_get_every_column_in_every_batch(tmp_path, tiny_model):
    (tmp_path / "mine.py").write_text("def asked(question, Answer):\n    return [len(text) for text in question]")
    (tmp_path / "rows.jsonl").write_text('{"question": "ab", "Answer": "1"}\n' * 4 + '{"question": "abc"}\n' * 4)
    functions = ["accuracy", f"{tmp_path}/mine.py:asked"]
    trace = train(tmp_path, tiny_model(), recipe="grpo", dataset=tmp_path / "rows.jsonl", reward_funcs=functions)
    assert trace.column("rewards/asked") == [2, 3]
    assert [value is None for value in trace.column("rewards/accuracy")] == [False, True]
