import numpy as np
import pytest
import torch
import transformers

from suite.batch.groups import Branch, Group
from suite.controller.preflight import load_checked
from suite.losses.loss import HeadSpec
from tests.support import parity, tiny
from tests.support.harness import layout, open_run, train, write_config

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
slow = pytest.mark.slow


@pytest.mark.parametrize(
    "settings",
    [
        dict(micro_batch_size=1),
        dict(max_tokens_per_microbatch=4096),
        dict(recipe="grpo", max_tokens_per_microbatch=1, max_tokens_per_inference_batch=4096),
        dict(recipe="grpo", max_tokens_per_microbatch=4096, micro_batch_size=2),
        dict(global_batch_size=128, train_iters=1, max_tokens_per_microbatch=4096),  # more tokens than the head's chunk
        pytest.param(
            layout(dp=2, pp=2, global_batch_size=2, overlap_grad_reduce=True), marks=slow
        ),  # empty microbatches
    ],
    ids=str,
)
@pytest.mark.slow
def test_how_a_batch_is_cut_changes_nothing(tmp_path, tiny_model, settings):
    parity.assert_matches(train(tmp_path, tiny_model(), **settings))


@pytest.mark.slow
def test_a_frozen_model_has_its_own_batch_size(tmp_path, tiny_model):
    """Each microbatch is copied to the host once, which the strict check counts, and the pass ends with one wait."""

    def syncs(name, **settings):
        trace = train(tmp_path / name, tiny_model(), True, recipe="grpo", train_iters=1, micro_batch_size=1, **settings)
        return next(event["syncs"] for event in trace.events() if event["moment"] == "after reference")

    assert (syncs("small"), syncs("large", max_tokens_per_inference_batch=4096)) == (17, 2)


@slow
@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_bfloat16_stays_near_float32(tmp_path, tiny_model, family):
    trace = train(
        tmp_path,
        tiny_model(family),
        True,
        torch_dtype="bfloat16",
        train_iters=1,
        **layout(tp=2) if family == "qwen3" else {},
    )
    errors, _ = parity.compare(trace)
    assert (
        errors["loss"] < parity.BFLOAT16["loss"] and errors["relative gradient"] < parity.BFLOAT16["relative gradient"]
    ), errors
    assert {weight.dtype for weight in parity.read_weights(trace.checkpoint).values()} == {torch.bfloat16}


@slow
@pytest.mark.parametrize("pp", [pytest.param(1, marks=pytest.mark.thorough), 2])
def test_smollm_by_name_gives_transformers_logits(tmp_path, pp):
    """The engine never forms all the logits, so they are read as log-probabilities of 600 tokens after one prompt."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(SMOLLM)
    text = np.array(tokenizer.encode("The capital of France is Paris, and the capital of Italy is"), np.int32)
    candidates = [Branch(np.array([token], np.int32), np.ones(1, bool)) for token in range(0, 49152, 82)]
    groups = [Group(text[:1], [Branch(text[1:], np.ones(len(text) - 1, bool))]), Group(text, candidates)]

    config, _ = load_checked(write_config(tmp_path, SMOLLM, max_tokens_per_microbatch=4096, **layout(pp=pp)), ())
    with open_run(config, tmp_path) as run:
        along, *after = run.policy.logprobs(groups)
        (contrast,) = run.policy.read(groups[:1], HeadSpec("contrast", tokens=(7268, 100)))
    with torch.no_grad():
        logits = parity.load(SMOLLM)(torch.from_numpy(text).long()[None]).logits[0]
    np.testing.assert_allclose(along, logits.log_softmax(-1)[np.arange(len(text) - 1), text[1:]], atol=1e-4)
    np.testing.assert_allclose(np.concatenate(after), logits[-1].log_softmax(-1)[::82], atol=1e-4)
    np.testing.assert_allclose(contrast, logits[-1, 7268] - logits[-1, 100], atol=1e-4)
