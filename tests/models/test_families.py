import json

import pytest
import torch
import transformers

from suite.common.errors import ConfigError
from suite.models.families import read_architecture
from tests.support import parity, tiny
from tests.support.harness import SAMPLE_DATA

PUBLISHED = SAMPLE_DATA / "configs"
SIZES = dict(
    hidden_size=256,
    intermediate_size=64,
    num_hidden_layers=2,
    num_attention_heads=32,
    vocab_size=50,
    max_position_embeddings=9000,
)
EXPERTS = dict(num_local_experts=4, num_experts_per_tok=2, moe_intermediate_size=8)


def read(folder, **fields):
    (folder / "config.json").write_text(json.dumps(SIZES | fields))
    return read_architecture(folder)


def assert_agrees_with_transformers(folder):
    ours, config = read_architecture(folder), transformers.AutoConfig.from_pretrained(folder)
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(config)
    assert ours.parameters == model.num_parameters()
    assert ours.norm_eps == config.rms_norm_eps
    attention = [layer.self_attn for layer in model.model.layers]
    assert list(ours.windows) == [
        getattr(each, "sliding_window", getattr(config, "sliding_window", None)) for each in attention
    ]
    frequencies = type(model.model.rotary_emb)(config).inv_freq
    torch.testing.assert_close(torch.tensor(ours.rope_frequencies), frequencies, rtol=1e-5, atol=0)


@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_names_and_shapes_are_those_that_transformers_saves(tiny_model, family):
    stored = {name: tuple(weight.shape) for name, weight in parity.read_weights(tiny_model(family)).items()}
    assert read_architecture(tiny_model(family)).shapes() == stored
    assert_agrees_with_transformers(tiny_model(family))


@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_fields_left_out_have_transformers_defaults(tmp_path, family):
    read(tmp_path, model_type=family, **EXPERTS if family in ("mixtral", "qwen3_moe") else {})
    assert_agrees_with_transformers(tmp_path)


@pytest.mark.parametrize("scaling", [None, {"type": "linear", "factor": 4.0}, tiny.LLAMA3_ROPE | {"rope_theta": 5e5}])
def test_the_older_rope_fields(tmp_path, scaling):
    read(tmp_path, model_type="llama", rope_theta=5e5, rope_scaling=scaling)
    assert_agrees_with_transformers(tmp_path)


@pytest.mark.skipif(not PUBLISHED.exists(), reason="the published models' configs are not beside the checkout")
def test_published_configs():
    for folder in PUBLISHED.iterdir():
        assert_agrees_with_transformers(folder)


@pytest.mark.parametrize(
    "fields",
    [
        dict(model_type="gemma2"),
        dict(architectures=["LlamaForTokenClassification"]),
        dict(rope_scaling={"rope_type": "yarn", "factor": 4}),
        dict(partial_rotary_factor=0.5),
        dict(hidden_act="gelu"),
        dict(mlp_bias=True),
        dict(attention_bias=True),
        dict(model_type="mistral", layer_types=["full_attention", "sliding_attention"]),
        dict(model_type="mixtral", router_jitter_noise=0.1),
        dict(model_type="qwen3_moe", mlp_only_layers=[0]),
    ],
)
def test_what_would_change_the_maths_leaves_the_fast_path(tmp_path, monkeypatch, fields):
    monkeypatch.setattr("suite.models.families.traced_architecture", lambda given: ("traced", given))
    fields = {"model_type": "llama"} | fields
    assert read(tmp_path, **fields) == ("traced", SIZES | fields)


def test_a_broken_size_is_refused_by_name(tmp_path):
    with pytest.raises(ConfigError, match="`hidden_size` is 'big'"):
        read(tmp_path, model_type="llama", hidden_size="big")
