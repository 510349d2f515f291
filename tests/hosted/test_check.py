"""The check says what is exact. The second opinion, which shares none of its arithmetic, must agree."""

import copy
from dataclasses import replace

import pytest
import torch
import transformers

from suite.common.errors import ConfigError
from suite.config.layouts import check_layout
from suite.config.sections import Layout
from suite.hosted.build import read_config
from suite.hosted.check import check
from suite.hosted.packed import PackedContext
from suite.hosted.shrink import shrink
from suite.hosted.trace import trace
from suite.models.verdict import LogitTransform, Verdict
from tests.support import families, hosted, second_opinion


def published_size(kind, **changes):
    """Real widths, windows and budgets, but few layers."""
    return transformers.CONFIG_MAPPING[kind](**{"num_hidden_layers": 3} | changes).to_dict()


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["bert", "bloom", "gpt2", "nemotron_h", "rwkv"])
def test_the_page_says_what_the_tool_finds(kind):
    row = families.try_type(kind)
    assert f"| {kind} | {row.trains} | {row.pipeline} |" in families.PAGE.read_text(), row


@pytest.mark.parametrize("part", ["logits", "gradient"])
def test_a_wrong_block_is_not_used(monkeypatch, tmp_path, part):
    attend = PackedContext.attend

    def wrong(self, spec, q, k, v):
        return attend(self, spec, q, 1.01 * k if part == "logits" else 1.01 * k - 0.01 * k.detach(), v)

    monkeypatch.setattr(PackedContext, "attend", wrong)
    fields = published_size("olmo2")
    verdict = check(fields)
    assert verdict.attention == "sdpa" and part in verdict.notice
    assert second_opinion.agrees(second_opinion.gaps(fields, verdict, tmp_path / "own"))
    assert not second_opinion.agrees(second_opinion.gaps(fields, Verdict(), tmp_path / "packed"))


def test_a_window_that_is_lost_shows_although_the_real_one_is_long(monkeypatch):
    attend = PackedContext.attend
    fields = published_size("gemma3_text", sliding_window=4096)
    assert check(fields).packed
    monkeypatch.setattr(
        PackedContext, "attend", lambda self, spec, *qkv: attend(self, replace(spec, window=None), *qkv)
    )
    assert not check(fields).packed


def test_a_sparse_budget_is_made_small_and_its_indexer_is_not_trained(tmp_path):
    fields = published_size("glm_moe_dsa", index_topk=2048, mlp_layer_types=["dense", "sparse", "sparse"])
    assert shrink(read_config(fields)).index_topk == 8
    verdict = check(fields)
    assert not verdict.packed
    assert verdict.untrained and all(".indexer." in name for name in verdict.untrained)
    assert second_opinion.agrees(second_opinion.gaps(fields, verdict, tmp_path))


def test_a_layer_that_changes_its_input_is_not_recomputed(monkeypatch):
    layer = transformers.models.olmo2.modeling_olmo2.Olmo2DecoderLayer
    forward = layer.forward
    fields, recomputed = published_size("olmo2"), Layout(recompute_granularity="full")
    check_layout(recomputed, trace(fields), gpus=1)
    monkeypatch.setattr(layer, "forward", lambda self, hidden, **keywords: forward(self, hidden.add_(1), **keywords))
    with pytest.raises(ConfigError, match="`recompute_granularity: full` is not possible.*called again"):
        check_layout(recomputed, trace(fields), gpus=1)


def gemma4(**changes):
    return published_size(
        "gemma4_text", num_hidden_layers=6, layer_types=["sliding_attention", "full_attention"] * 3, **changes
    )


def test_a_stage_cannot_start_between_shared_keys_and_their_readers(tmp_path):
    fields = gemma4(hidden_size_per_layer_input=0, num_kv_shared_layers=2)  # layers 4 and 5 read layers 2 and 3
    verdict = check(fields)
    assert list(verdict.refused_cuts) == [3, 4, 5]
    assert verdict.pipeline_problem([2, 4]) is None
    assert "Stages can start at layers 1, 2," in verdict.pipeline_problem([3, 3])
    assert second_opinion.agrees(second_opinion.gaps(fields, verdict, tmp_path))


def test_inputs_for_each_layer_forbid_a_pipeline(tmp_path):
    fields = gemma4(hidden_size_per_layer_input=256)
    verdict = check(fields)
    assert "needs `pipeline_model_parallel_size: 1`" in verdict.pipeline_problem([3, 3])
    assert not second_opinion.agrees(second_opinion.gaps(fields, replace(verdict, refused_cuts={}), tmp_path))


@pytest.mark.parametrize(
    ("kind", "changes", "transform"),
    [
        ("gemma2", dict(final_logit_softcapping=30.0), LogitTransform(softcap=30.0)),
        ("granite", dict(logits_scaling=8.0), LogitTransform(scale=0.125)),
        ("phi", {}, LogitTransform(bias_name="lm_head.bias")),
    ],
)
def test_what_is_done_to_the_logits_is_found(kind, changes, transform):
    assert check(published_size(kind, **changes)).logits == transform


def test_anything_else_that_is_done_to_the_logits_is_refused(monkeypatch):
    forward = transformers.Olmo2ForCausalLM.forward

    def clamped(self, **keywords):
        out = forward(self, **keywords)
        out.logits = out.logits.clamp(max=20)  # which a small random model never reaches
        return out

    monkeypatch.setattr(transformers.Olmo2ForCausalLM, "forward", clamped)
    with pytest.raises(ConfigError, match="more to its logits than scale and cap them"):
        check(published_size("olmo2"))


def test_long_rope_shares_no_prefix_beyond_its_short_frequencies():
    fields = hosted.config("phi3", original_max_position_embeddings=40).to_dict()
    verdict = check(fields)
    assert verdict.packed and verdict.sharing_limit == 40


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        (dict(model_type="bert"), "it is not causal"),
        (dict(model_type="t5"), "no causal language model of the type 't5'"),
        (dict(model_type="mine"), "has no model type 'mine'. Check `model_type`"),
        (
            dict(model_type="mine", auto_map={"AutoConfig": "mine.Config"}),
            "never runs the code that comes with a model",
        ),
        (dict(model_type="olmo2", hidden_size="wide"), "cannot read its config .*hidden_size"),
    ],
)
def test_refusals_give_the_reason(fields, message):
    with pytest.raises(ConfigError, match=message):
        check(fields)


def test_the_check_leaves_no_mark():
    fields = published_size("olmo2")
    before, state = copy.deepcopy(fields), torch.get_rng_state()
    check(fields)
    assert fields == before and torch.equal(state, torch.get_rng_state())
