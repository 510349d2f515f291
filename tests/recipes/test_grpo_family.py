"""Each variant against the loss code of TRL's GRPOTrainer, over two steps on one generation, so that ratios clip."""

import copy
import dataclasses
import shutil

import datasets
import numpy as np
import pytest
import torch
import trl
from trl.trainer.callbacks import SyncRefModelCallback

from suite.batch.groups import branches
from tests.support import parity, reward, tiny
from tests.support.harness import layout, train

slow = pytest.mark.slow
STOPS = (2, *range(39, 51))
VARIANTS = {
    "grpo-sequence-level": dict(importance_sampling_level="sequence", epsilon=0.03),
    "bnpo-rloo": dict(loss_type="bnpo", advantage_estimator="rloo"),
    "dr_grpo-teacher": dict(loss_type="dr_grpo", scale_rewards="none", teacher_kl_coef=0.3),
    "dapo-overlong": dict(loss_type="dapo", epsilon_high=0.28, overlong_filter=True, beta=0),
    "cispo-reinforce++": dict(
        loss_type="cispo", epsilon_high=1.1, advantage_estimator="reinforce_plus_plus", kl_in_reward=False
    ),
    "sapo-top-entropy": dict(loss_type="sapo", tau_pos=0.7, tau_neg=2.0, top_entropy_quantile=0.4),
    "bnpo-delta-entropy": dict(loss_type="bnpo", epsilon=0.03, delta=1.05, entropy_coef=0.3),
}


def advantages(settings, rewards):
    centred = rewards - rewards.mean(1, keepdim=True)
    if settings.advantage_estimator == "rloo":
        return rewards - (rewards.sum(1, keepdim=True) - rewards) / (rewards.size(1) - 1)
    if settings.advantage_estimator == "reinforce_plus_plus":
        return centred / (centred.std() + 1e-4)
    return centred if settings.scale_rewards == "none" else centred / (rewards.std(1, keepdim=True) + 1e-4)


def trl_trainer(model, trace):
    settings = trace.config.algorithm
    arguments = trl.GRPOConfig(
        output_dir=trace.folder / "trl", use_cpu=True, bf16=False, report_to="none", temperature=0.7,
        max_completion_length=10, beta=0.0, use_bias_correction_kl=False, gradient_checkpointing=False,
        **settings.model_dump(include={"loss_type", "epsilon", "epsilon_high", "importance_sampling_level"}),
        **settings.model_dump(include={"delta", "entropy_coef", "top_entropy_quantile"}),
        sapo_temperature_pos=settings.tau_pos, sapo_temperature_neg=settings.tau_neg,
    )  # fmt: skip
    rows = datasets.Dataset.from_list([{"prompt": "a"}])
    trainer = trl.GRPOTrainer(model, reward.varied, arguments, rows, processing_class=tiny.tokenizer())
    trainer.beta = 0 if settings.kl_in_reward else settings.beta
    trainer.current_gradient_accumulation_steps = 1
    return trainer


def trl_loss(model, start, trace, step):
    settings = trace.config.algorithm
    everything = [group for groups, _ in trace.steps for group in groups]
    tails = [branch.tokens.tolist() for branch in branches(everything)]
    kept = torch.tensor([not settings.overlong_filter or tail[-1] in STOPS for tail in tails])

    def padded(rows, side="right"):
        return torch.nn.utils.rnn.pad_sequence(list(map(torch.as_tensor, rows)), batch_first=True, padding_side=side)

    @torch.no_grad()
    def scored_by(scorer):
        prefixes = [group.prefix.tolist() for group in everything for _ in group.branches]
        rows = [torch.tensor(prefix + tail) for prefix, tail in zip(prefixes, tails, strict=True)]
        logprobs = [
            (scorer(ids[None]).logits[0, :-1] / 0.7).log_softmax(-1).gather(1, ids[1:, None])[:, 0] for ids in rows
        ]
        return padded([values[-len(tail) :] for values, tail in zip(logprobs, tails, strict=True)])

    old, mask = scored_by(start), padded([[1] * len(tail) for tail in tails]) * kept[:, None]
    reference = scored_by(parity.load(settings.ref_model))
    rewards = torch.tensor(reward.varied(tails)) - settings.beta * settings.kl_in_reward * (
        (old - reference) * mask
    ).sum(1)
    gains = advantages(settings, rewards.view(-1, 4)).reshape(-1, 1)
    if settings.teacher_model:
        gains = gains + settings.teacher_kl_coef * (scored_by(parity.load(settings.teacher_model)) - old)
    prompts = [group.prefix.tolist() for group in everything for _ in group.branches]
    inputs = {
        "prompt_ids": padded(prompts, "left"),
        "prompt_mask": padded([[1] * len(prompt) for prompt in prompts], "left"),
        "completion_ids": padded(tails),
        "completion_mask": mask,
        "advantages": gains,
        "old_per_token_logps": old,
        "ref_per_token_logps": reference,
    }
    inputs = {name: values.chunk(2)[step - 1] for name, values in inputs.items()} | {
        "num_items_in_batch": mask.sum() / 2
    }
    trainer = trl_trainer(model, trace)
    model.eval()  # in training mode, TRL would divide by its gradient accumulation again
    return trainer._compute_loss(model, inputs)


@pytest.mark.parametrize(
    "ranks", [pytest.param({}, id="one"), pytest.param(layout(tp=2, pp=2), marks=slow, id="tp2-pp2")]
)
@pytest.mark.parametrize("name", VARIANTS)
@pytest.mark.slow
def test_the_loss_and_its_gradients_equal_trls(tmp_path, tiny_model, name, ranks):
    settings = (
        dict(recipe="grpo", steps_per_generation=2, global_batch_size=8, ref_model=tiny_model(seed=2)) | VARIANTS[name]
    )
    if "teacher_kl_coef" in settings:
        settings["teacher_model"] = tiny_model("qwen3", seed=1)
    trace = train(tmp_path, tiny_model(), strict=not ranks, **settings, **ranks)
    parity.assert_matches(trace, trl_loss)
    assert trace.column("lag") == [0, 1]
    if settings.get("loss_type") != "sapo":
        assert trace.column("clip_fraction")[0] == 0 < trace.column("clip_fraction")[1]
    assert max(trace.column("logprob_gap")) < 1e-4


@slow
def test_iterations_go_through_the_samples_again_as_in_trl(tmp_path, tiny_model):
    settings = dict(steps_per_generation=2, num_iterations=2, global_batch_size=8, train_iters=5, loss_type="dapo")
    trace = train(tmp_path, tiny_model(), recipe="grpo", ref_model=tiny_model(seed=2), **settings)
    batches = [[branch.tokens.tolist() for branch in branches(groups)] for groups, _ in trace.steps]
    assert batches[:2] == batches[2:4] and batches[4] not in batches[:2]
    assert trace.column("lag") == [0, 1, 2, 3, 0] and len(trace.completions) == 24

    def loss(model, start, trace, step):
        if step < 5:
            return trl_loss(model, start, dataclasses.replace(trace, steps=trace.steps[:2]), (step - 1) % 2 + 1)
        return trl_loss(model, copy.deepcopy(model), dataclasses.replace(trace, steps=trace.steps[4:] * 2), 1)

    parity.assert_matches(trace, loss)


@slow
@pytest.mark.parametrize(
    "ranks",
    [{}, pytest.param(layout(tp=2, pp=2, decoder_first_pipeline_num_layers=1), marks=pytest.mark.thorough)],
    ids=["one", "tp2-pp2"],
)
def test_the_reference_follows_the_policy_as_in_trl_and_resumes_exactly(tmp_path, tiny_model, ranks):
    settings = dict(sync_ref_model=True, ref_model_sync_steps=2, train_iters=3, save_steps=2, offload_model=True)
    trace = train(tmp_path, tiny_model(), recipe="grpo", global_batch_size=8, **settings, **ranks)

    def loss(model, reference, trace, step):
        if step == 3:
            SyncRefModelCallback._sync_target_model(model, reference, alpha=0.6)
        return parity.grpo_loss(model, reference, trace, step)

    parity.assert_matches(trace, loss)
    weights = parity.read_weights(trace.checkpoint)
    shutil.rmtree(trace.checkpoint)
    resumed = train(tmp_path, tiny_model(), recipe="grpo", global_batch_size=8, **settings, **ranks)
    assert len(resumed.steps) == 1 and parity.largest_difference(parity.read_weights(resumed.checkpoint), weights) == 0


def test_a_save_waits_for_the_end_of_a_generation_and_resumes_exactly(tmp_path, tiny_model):
    common = dict(recipe="grpo", steps_per_generation=2, global_batch_size=8, train_iters=5, save_steps=3)
    unbroken = train(tmp_path, tiny_model(), **common)
    assert sorted(path.name for path in (tmp_path / "run").glob("checkpoint-*")) == ["checkpoint-4", "checkpoint-5"]
    losses, completions = unbroken.column("loss"), unbroken.completions
    (unbroken.checkpoint / "hetsuite.json").unlink()
    resumed = train(tmp_path, tiny_model(), **common)
    assert len(resumed.steps) == 1 and (resumed.column("loss"), resumed.completions) == (losses, completions)


def test_dynamic_sampling_replaces_groups_of_equal_rewards_and_validation_counts_passes(tmp_path, tiny_model):
    (tmp_path / "rare.py").write_text(
        "def rare(completion_ids):\n    return [float(sum(ids) % 6 == 0) for ids in completion_ids]"
    )
    common = dict(recipe="grpo", train_iters=1, global_batch_size=32, reward_funcs=f"{tmp_path}/rare.py:rare")
    rows = tiny.write_rows(tmp_path / "rows.jsonl", "grpo", 8)
    plain = train(tmp_path / "plain", tiny_model(), dataset=rows, val_dataset=rows, lr=0, **common)
    dynamic = train(tmp_path / "dynamic", tiny_model(), dataset=rows, dynamic_sample=True, **common)
    assert dynamic.column("zero_advantage_share") == [0] and plain.column("zero_advantage_share")[0] > 0
    assert dynamic.column("reward") == plain.column("reward") and len(dynamic.steps[0][0]) == 8

    before, after = (
        {key: row[key] for key in row if "pass" in key or "reward" in key} for row in plain.rows if "eval_time" in row
    )
    assert before == after, "validation draws the same samples from the same weights"
    assert 0 < before["eval_pass@1"] == before["eval_reward"] < before["eval_pass@4"] <= 4 * before["eval_pass@1"]


@pytest.mark.slow
def test_a_teacher_alone_guides_the_policy(tmp_path, tiny_model):
    settings = dict(recipe="grpo", reward_funcs=None, num_generations=1, beta=0, train_iters=8, global_batch_size=32)
    teacher = {"model": tiny_model("qwen3", seed=1), "gpus": 1}
    trace = train(tmp_path, tiny_model(), teacher=teacher, split_dataset_ratio=0.5, **settings)
    drift = trace.column("teacher_kl")
    assert np.mean(drift[-2:]) < 0.8 * drift[0] and set(trace.column("reward")) == {None}
    assert trace.rows[-1]["best_metric"] == trace.column("eval_teacher_kl")[1] < trace.column("eval_teacher_kl")[0]
