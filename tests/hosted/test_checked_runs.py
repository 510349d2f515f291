"""Whole runs of models that only their check admits, against transformers."""

import pytest
import torch
import torch.nn.functional as F
import transformers

from suite.common.errors import ConfigError
from suite.hosted.build import read_config
from suite.hosted.check import random_model, shallow_copy
from suite.hosted.shrink import shrink
from tests.support import harness, parity, tiny

pytestmark = pytest.mark.slow
SHARED_KEYS = dict(num_hidden_layers=6, layer_types=["sliding_attention", "full_attention"] * 3, num_kv_shared_layers=2)


def save_model(folder, kind, **changes):
    if kind not in transformers.CONFIG_MAPPING:
        pytest.skip(f"this transformers has no {kind}")
    fields = shrink(transformers.CONFIG_MAPPING[kind](**changes)).to_dict()
    fields |= dict(pad_token_id=None)  # transformers gives its row no gradient
    if "swiglu_limit" in fields:
        fields["swiglu_limit"] = 10.0  # at the clamp's edge, a weight's rounding switches a gradient on or off
    torch.manual_seed(0)
    shallow_copy(random_model(read_config(fields))).save_pretrained(folder)
    tiny.tokenizer().save_pretrained(folder)
    return folder


def thorough(*values):
    return pytest.param(*values, marks=pytest.mark.thorough)


@pytest.mark.parametrize(
    ("kind", "changes", "layout"),
    [
        ("llama4_text", dict(num_hidden_layers=4), dict(pp=2)),
        thorough("deepseek_v4", dict(num_hidden_layers=5), dict(pp=2)),
        thorough("gemma4_text", SHARED_KEYS | dict(final_logit_softcapping=30.0), dict(recompute_granularity="full")),
        thorough("nemotron_h", {}, dict(pp=2)),
        thorough("llama4_text", dict(num_hidden_layers=5), dict(dp=2, overlap_grad_reduce=True)),
        thorough("glm_moe_dsa", dict(num_hidden_layers=5), dict(pp=2, recompute_granularity="full")),
        thorough("qwen4_text", dict(num_hidden_layers=5), dict(pp=2)),
        thorough("gpt2", dict(n_layer=3), dict(pp=2)),
        thorough("bloom", dict(n_layer=3), {}),
    ],
)
def test_sft(tmp_path, kind, changes, layout):
    model = save_model(tmp_path / "model", kind, **changes)
    parity.assert_matches(harness.train(tmp_path, model, **harness.layout(**layout)))


def dpo_loss(model, start, trace, step):
    groups, _ = trace.steps[step - 1]
    ours, before = (torch.stack([each.sum() for each in parity.logprobs(one, groups)]) for one in (model, start))
    chosen, rejected = (ours - before.detach()).view(-1, 2).T
    return -F.logsigmoid(trace.config.algorithm.beta * (chosen - rejected)).mean()


def test_pairs_stay_together_when_their_sequences_run_in_turn(tmp_path):
    model = save_model(tmp_path / "model", "llama4_text", num_hidden_layers=4)
    parity.assert_matches(harness.train(tmp_path, model, strict=True, recipe="dpo"), dpo_loss)


def test_a_cut_through_a_side_channel_is_refused_before_the_run(tmp_path):
    model = save_model(tmp_path / "model", "gemma4_text", hidden_size_per_layer_input=0, **SHARED_KEYS)
    with pytest.raises(ConfigError, match="cannot start at layer 3.*can start at layers 1, 2,"):
        harness.train(tmp_path, model, **harness.layout(pp=2))
