"""The traced costs of layers, against torch's count of transformers' eager code and the hand-written formulas."""

import pytest
import torch
import transformers
from torch.utils.flop_counter import FlopCounterMode

from suite.hosted.build import decoder_layers
from suite.hosted.cost_probe import layer_costs
from suite.models.families import read_architecture
from suite.models.layer_costs import ScanShape
from suite.models.verdict import Verdict
from tests.support import hosted

TOKENS = 7
aten = torch.ops.aten


@pytest.mark.parametrize("family", ["deepseek_v3", "gpt_oss", "gemma3_text", "gpt2"])
def test_each_layers_arithmetic_is_what_torch_counts(family):
    """Eager attention takes every key for every token."""
    model = hosted.model(family, **dict(n_embd=32, n_layer=2, n_head=4) if family == "gpt2" else {})
    work, memory = layer_costs(model.config, Verdict(), top_k=2)
    with FlopCounterMode(display=False) as counter:
        model(torch.arange(TOKENS)[None])
    paths = {module: f"{type(model).__name__}.{path}" for path, module in model.named_modules()}
    for layer, traced in zip(decoder_layers(model), work, strict=True):
        counted = counter.get_flop_counts()[paths[layer]]
        assert 2 * TOKENS * traced.products == counted.get(aten.mm, 0) + counted.get(aten.addmm, 0)
        assert 2 * TOKENS**2 * sum(attention.per_key for attention in traced.attention) == counted[aten.bmm]
    weights = [layer.split_weights + layer.expert_weights + layer.whole_weights for layer in memory]
    assert weights == [sum(x.numel() for x in layer.state_dict().values()) for layer in decoder_layers(model)]
    assert not any(layer.rough for layer in memory)


def test_each_kind_of_layer_has_its_own_blocks():
    work, memory = layer_costs(hosted.config("qwen3_next"), Verdict(), top_k=2)
    assert [layer.scans for layer in work] == [(ScanShape(8, 8, 8),)] * 3 + [()] + [(ScanShape(8, 8, 8),)]
    assert [len(layer.attention) for layer in work] == [0, 0, 0, 1, 0]
    assert [layer.expert_weights for layer in memory] == [0] + [4 * 3 * 24 * 32] * 4
    work, _ = layer_costs(hosted.config("gpt_oss"), Verdict(), top_k=2)
    assert [layer.attention[0].window for layer in work] == [6, None, 6, None, 6]


@pytest.mark.parametrize("family", ["mistral", "qwen3_moe"])
def test_both_paths_count_the_same_arithmetic(tiny_model, family):
    folder = tiny_model(family)
    assert read_architecture(folder, traced=True).layer_work == read_architecture(folder).layer_work


def test_scores_that_are_written_out_grow_with_the_sequence():
    """Each of four heads keeps its softmax in float32 and in bfloat16."""
    for attention, per_key in (("eager", 4 * (4 + 2)), ("sdpa", 0)):
        _, (layer, *_) = layer_costs(hosted.config("olmo2"), Verdict(attention), top_k=1)
        assert (layer.kept.per_key, layer.rough) == (pytest.approx(per_key), False)


def test_a_layer_that_needs_values_is_estimated_from_its_weights(monkeypatch):
    traced = layer_costs(hosted.config("smollm3"), Verdict(), top_k=1)
    monkeypatch.setattr(transformers.models.smollm3.modeling_smollm3.SmolLM3MLP, "forward", lambda _, x: x.tolist())
    work, (layer, *_) = layer_costs(hosted.config("smollm3"), Verdict(), top_k=1)
    assert layer.rough and work == traced[0]
    assert sum(layer.kept) > sum(traced[1][0].kept)  # it errs high
