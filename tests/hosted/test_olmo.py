"""A published model of a family that has no code here, loaded by its name and cut into two stages."""

import numpy as np
import pytest
import torch
import transformers

from suite.batch.groups import Branch, Group
from suite.controller.preflight import load_checked
from suite.losses.loss import HeadSpec
from tests.support import parity
from tests.support.harness import SAMPLE_DATA, layout, open_run, read_lines, train, write_config

OLMO = "allenai/OLMo-2-0425-1B-Instruct"
GSM8K = SAMPLE_DATA / "gsm8k"
TWO_STAGES = layout(pp=2, tuner_type="lora", max_tokens_per_microbatch=256, weight_bucket_mb=64, stall_timeout=900)
pytestmark = [pytest.mark.slow, pytest.mark.thorough, pytest.mark.timeout(1800), pytest.mark.xdist_group("olmo")]


def scored(tokens):
    return Branch(np.array(tokens, np.int32), np.ones(len(tokens), bool))


def test_its_logits_are_transformers(tmp_path):
    """New adapters add nothing, and spare the memory of an optimizer for all weights."""
    text = transformers.AutoTokenizer.from_pretrained(OLMO).encode("A baker sells 12 loaves a day, so in a week she")
    probed = range(0, 100_352, 392)
    groups = [
        Group(np.array(text[:1], np.int32), [scored(text[1:])]),
        Group(np.array(text, np.int32), [scored([token]) for token in probed]),
    ]
    config, _ = load_checked(write_config(tmp_path, OLMO, **TWO_STAGES), ())
    with open_run(config, tmp_path) as run:
        along, *after = run.policy.logprobs(groups)
        (contrast,) = run.policy.read(groups[:1], HeadSpec("contrast", tokens=(7268, 100)))
    with torch.no_grad():
        logits = parity.load(OLMO)(torch.tensor([text])).logits[0]
    logprobs = logits.log_softmax(-1)
    want = torch.cat(
        [logprobs[range(len(text) - 1), text[1:]], logprobs[-1, probed], logits[-1, [7268]] - logits[-1, 100]]
    )
    got = np.concatenate([along, *after, contrast])
    print("largest difference", np.abs(got - want.numpy()).max())
    np.testing.assert_allclose(got, want, atol=1e-4, rtol=0)


@pytest.mark.skipif(not GSM8K.exists(), reason="GSM8K is not beside the checkout")
def test_lora_on_gsm8k_lowers_its_validation_loss(tmp_path):
    files = {}
    for key, split, count in (("dataset", "train", 8), ("val_dataset", "test", 4)):
        shortest = sorted((GSM8K / f"{split}.jsonl").read_text().splitlines(), key=len)[:count]
        files[key] = tmp_path / f"{split}.jsonl"
        files[key].write_text("\n".join(shortest))
    settings = dict(train_iters=4, global_batch_size=2, lr=3e-4, adam_eps=1e-8, merge_lora=False)
    train(tmp_path, OLMO, tensors=False, **TWO_STAGES, **files, **settings)
    before, after = (row["eval_loss"] for row in read_lines(tmp_path / "run" / "logging.jsonl") if "eval_loss" in row)
    print("validation loss", before, after)
    assert after < 0.8 * before
