"""What a run saves of a model that was published in a wrapper or quantised, and with each kind of head."""

import json
import shutil

import pytest
import torch
import transformers

from suite.common.errors import ConfigError
from suite.controller.preflight import load_checked
from suite.hosted.model_files import open_weights
from suite.models.families import read_architecture
from suite.weights.files import write_weights
from suite.weights.folder import Description, describe_model
from tests.support import harness, hosted, parity, published
from tests.support.harness import layout, train
from tests.support.published import read_files

IDS = torch.arange(5, 17)[None]


def fields_of(folder):
    return json.loads((folder / "config.json").read_text())


def load_as_named(folder):
    """By the class that config.json names."""
    kind = getattr(transformers, fields_of(folder)["architectures"][0])
    model, report = kind.from_pretrained(folder, dtype=torch.float32, output_loading_info=True)
    assert not report["missing_keys"] and not report["mismatched_keys"], report
    return model


@pytest.mark.slow
def test_a_wrapped_model_resumes_in_another_layout_and_is_saved_as_it_was_published(tmp_path):
    source = published.save_wrapped(tmp_path / "source", "qwen3_5_moe")
    unbroken = train(tmp_path / "unbroken", source, train_iters=3, tensors=False)
    train(tmp_path / "broken", source, train_iters=1, tensors=False, **layout(tp=2, ep=2))
    resumed = train(tmp_path / "broken", source, train_iters=3, tensors=False, save_total_limit=1, **layout(pp=2))

    before, after = read_files(source), read_files(resumed.checkpoint)
    assert parity.largest_difference(after, read_files(unbroken.checkpoint)) < parity.FLOAT32["weight"]
    assert {key: (x.shape, x.dtype) for key, x in after.items()} == {k: (x.shape, x.dtype) for k, x in before.items()}
    unchanged = {key for key in before if torch.equal(before[key], after[key])}
    assert unchanged == {key for key in before if key.startswith(("mtp.", "model.visual."))}
    assert type(load_as_named(resumed.checkpoint)) is transformers.Qwen3_5MoeForConditionalGeneration
    assert (resumed.checkpoint / "preprocessor_config.json").exists()


@pytest.mark.slow
def test_an_fp8_model_is_saved_dequantised_and_keeps_its_float32_weights(tmp_path, tiny_model):
    source = shutil.copytree(tiny_model("deepseek_v3"), tmp_path / "source")
    published.rewrite(source, read_files(source) | {"model.layers.5.eh_proj.weight": torch.randn(32, 64) / 10})
    exact = published.to_fp8(source, (10, 7), weight_block_size=[10, 7])
    checkpoint = train(tmp_path, source, lr=0, train_iters=1, torch_dtype="bfloat16", tensors=False).checkpoint

    saved = read_files(checkpoint)
    assert saved.keys() == exact.keys() and "quantization_config" not in fields_of(checkpoint)
    assert all(torch.equal(saved[key], exact[key].to(saved[key].dtype)) for key in exact)
    assert saved["model.layers.1.mlp.gate.e_score_correction_bias"].dtype == torch.float32
    assert saved["model.layers.5.eh_proj.weight"].dtype == torch.bfloat16
    load_as_named(checkpoint)


@pytest.mark.parametrize("head", ["score", "embedding"])
@pytest.mark.parametrize("family", ["gemma3", "qwen3_5", "gpt_neox"])
def test_other_heads_load_in_transformers(tmp_path, family, head):
    save = published.save_wrapped if family in published.TOWERS else hosted.save_model
    source = save(tmp_path / "source", family)
    architecture = read_architecture(source)
    files = open_weights(source, architecture)
    score = torch.randn(1, architecture.hidden)
    weights = [(name, files.read(name) if name in files else score) for name in architecture.shapes(head)]
    write_weights(tmp_path, [*files.as_published(weights), *files.untrained(torch.float32)])
    describe_model(tmp_path, source, Description(head, "float32", [2], 0, 64))

    states = load_as_named(source).get_decoder()(IDS).last_hidden_state
    padded = torch.cat([IDS, torch.zeros(1, 2, dtype=torch.long)], dim=1)
    if head == "score":
        torch.testing.assert_close(load_as_named(tmp_path)(padded).logits, states[:, -1] @ score.T)
    else:
        torch.testing.assert_close(load_as_named(tmp_path)(IDS).last_hidden_state, states)


@pytest.mark.parametrize(("family", "recipe"), [("glm4_moe", "rm"), ("minicpm3", "embedding")])
def test_a_head_that_nothing_would_load_is_refused_before_the_queue(tmp_path, tiny_model, family, recipe):
    """MiniCPM3 has a bare decoder, but its language model divides the hidden states on their way to the head."""
    model = tiny_model(family, num_key_value_heads=4)
    with pytest.raises(ConfigError, match="transformers has no class for"):
        load_checked(harness.write_config(tmp_path, model, recipe=recipe), ())
