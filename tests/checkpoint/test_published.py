"""Files in the forms in which models are published: read as transformers reads them, and written back alike."""

import json
import shutil

import pytest
import torch
import transformers

from suite.common.errors import ConfigError
from suite.controller.preflight import load_checked
from suite.hosted.build import meta_model, read_config
from suite.hosted.model_files import open_weights
from suite.hosted.stored_names import TensorShare, pieces_of, stored_weights
from suite.models.families import read_architecture
from suite.weights import files as weight_files
from suite.weights.files import WeightFiles
from suite.weights.pieces import Piece
from tests.support import harness, hosted, published
from tests.support.published import read_files, rewrite


def reference(folder, kind=transformers.AutoModelForCausalLM, **options):
    model, report = kind.from_pretrained(folder, dtype=torch.float32, output_loading_info=True, **options)
    assert not report["missing_keys"] and not report["mismatched_keys"], report
    return model


def assert_read_as_transformers_does(folder, model):
    """Each matrix is read in shares of its columns, and each tensor in shares of its rows, as by two ranks."""
    architecture = read_architecture(folder)
    files = open_weights(folder, architecture)
    files.check(architecture.shapes())
    config = read_config(json.loads(read_architecture(folder, traced=True).config))
    wanted = model.state_dict()
    for name, stored in stored_weights(meta_model(config, torch.float32)).items():
        whole = wanted[name]
        if architecture.tied and stored[0].name == architecture.head_name:
            continue
        for dim in range(2 if whole.dim() == 2 else 1):
            for stretch in (range(whole.size(dim) // 2), range(whole.size(dim) // 2, whole.size(dim))):
                want = whole.narrow(dim, stretch.start, len(stretch))
                got = torch.empty(want.shape, dtype=want.dtype)
                files.load(pieces_of(got, stored, TensorShare(dim, [stretch])))
                assert torch.equal(got, want), name


def written_back(folder):
    architecture = read_architecture(folder)
    files = open_weights(folder, architecture)
    weights = ((name, files.read(name)) for name in architecture.shapes())
    return dict([*files.as_published(weights), *files.untrained(torch.float32)])


def assert_same(got, want):
    assert got.keys() == want.keys()
    assert all(got[key].dtype == want[key].dtype and torch.equal(got[key], want[key]) for key in want)


def bare_decoder(folder, family):
    hosted.model(family, tie_word_embeddings=True).model.save_pretrained(folder)
    return folder


@pytest.mark.parametrize(
    ("save", "family"),
    [
        (hosted.save_model, "deepseek_v3"),
        (published.save_stacked, "deepseek_v3"),
        (published.save_stacked, "mixtral"),
        (hosted.save_model, "minimax_m2"),
        (hosted.save_model, "gpt_neox"),
        (published.save_wrapped, "qwen3_5_moe"),
        (published.save_wrapped, "gemma3"),
        (hosted.save_model, "nemotron_h"),
        (published.save_stacked, "nemotron_h"),
        (hosted.save_model, "olmo_hybrid"),  # its convolution is three in the files
        (hosted.save_model, "sarvam_moe"),  # its three projections are one
    ],
)
def test_each_form_is_read_as_transformers_reads_it_and_written_back_as_it_was(tmp_path, save, family):
    if family not in transformers.CONFIG_MAPPING:
        pytest.skip("this transformers lacks the family")
    folder = save(tmp_path, family)
    wrapped = {"kind": transformers.AutoModelForImageTextToText} if save is published.save_wrapped else {}
    assert_read_as_transformers_does(folder, reference(folder, **wrapped))
    assert_same(written_back(folder), read_files(folder))


def test_a_bare_decoder_under_pefts_prefix_is_written_back_as_a_language_model(tmp_path):
    weights = read_files(bare_decoder(tmp_path, "deepseek_v3"))
    model = reference(tmp_path)
    rewrite(tmp_path, {f"base_model.model.{key}": weight for key, weight in weights.items()})
    assert_read_as_transformers_does(tmp_path, model)
    assert_same(written_back(tmp_path), {f"model.{key}": weight for key, weight in weights.items()})


def test_a_missing_expert_is_refused(tmp_path):
    weights = read_files(hosted.save_model(tmp_path, "deepseek_v3"))
    del weights["model.layers.2.mlp.experts.1.up_proj.weight"]
    with pytest.raises(ConfigError, match=r"layers.2.mlp.experts.gate_up_proj is stored in 6 parts of 8"):
        open_weights(rewrite(tmp_path, weights), read_architecture(tmp_path))


def test_scalars_and_integers_are_read_exactly(tmp_path):
    (tmp_path / "config.json").write_text("{}")
    weights = {"scalar": torch.tensor(0.3), "table": torch.tensor([[2**40 + 1, 3], [4, 5]])}
    files = WeightFiles([rewrite(tmp_path, weights) / "model.safetensors"])
    got = {name: torch.zeros_like(weight) for name, weight in weights.items()}
    assert not files.check({"scalar": (), "table": (2, 2)})
    files.load([Piece("scalar", range(1), range(1), got["scalar"]), Piece("table", range(2), range(2), got["table"])])
    assert_same(got, weights)


@pytest.mark.parametrize("family", ["deepseek_v3", "qwen3"])
def test_fp8_blocks_are_dequantised_as_by_transformers(tmp_path, tiny_model, monkeypatch, family):
    monkeypatch.setattr(weight_files, "_READ_ELEMENTS", 100)
    folder = shutil.copytree(tiny_model(family), tmp_path / "model")
    exact = published.to_fp8(folder, (8, 4), weight_block_size=[8, 4])
    settings = transformers.FineGrainedFP8Config(dequantize=True, weight_block_size=(8, 4))
    assert_read_as_transformers_does(folder, reference(folder, quantization_config=settings))
    assert_same(written_back(folder), exact)


@pytest.mark.parametrize(
    "form",
    [
        dict(block=(10, 7), weight_block_size=[10, 7]),  # with short last blocks, as in DeepSeek-V3
        dict(block=(None, None), shape=()),
        dict(block=(None, None), scales="weight_scale", shape=(1,)),
        dict(block=(1, None), scales="weight_scale", quant_method="fbgemm_fp8"),
        dict(
            block=(10, 7),
            scales="weight_scale",
            quant_method="compressed-tensors",
            config_groups={"0": {"weights": {"type": "float", "num_bits": 8, "block_structure": [10, 7]}}},
        ),
    ],
)
def test_each_kind_of_fp8_scale(tmp_path, tiny_model, form):
    folder = shutil.copytree(tiny_model("qwen3"), tmp_path / "model")
    exact = published.to_fp8(folder, **form)
    rewrite(folder, read_files(folder) | {"model.layers.0.mlp.up_proj.input_scale": torch.ones(())})
    files = open_weights(folder, read_architecture(folder))
    assert_same({name: files.read(name) for name in files}, exact)


def test_fp8_without_its_scales_is_refused(tmp_path, tiny_model):
    folder = shutil.copytree(tiny_model("qwen3"), tmp_path / "model")
    published.to_fp8(folder, (8, 4), scales="other")
    with pytest.raises(ConfigError, match="is in FP8, but the files have no"):
        open_weights(folder, read_architecture(folder))


def test_mxfp4_is_dequantised_as_by_transformers(tmp_path):
    published.to_mxfp4(hosted.save_model(tmp_path, "gpt_oss", intermediate_size=64))
    model = reference(tmp_path, quantization_config=transformers.Mxfp4Config(dequantize=True))
    assert_read_as_transformers_does(tmp_path, model.float())


@pytest.mark.parametrize(
    ("settings", "name"),
    [
        ({"quant_method": "awq", "bits": 4}, "awq"),
        ({"load_in_4bit": True}, "an unnamed method"),
        (
            {"quant_method": "compressed-tensors", "config_groups": {"0": {"weights": {"type": "int", "num_bits": 8}}}},
            "compressed-tensors other than plain FP8",
        ),
    ],
)
def test_other_quantisations_are_refused_before_the_queue(tmp_path, tiny_model, settings, name):
    folder = rewrite(shutil.copytree(tiny_model(), tmp_path / "model"), {}, quantization_config=settings)
    with pytest.raises(ConfigError, match=f"quantised with {name}, .* unquantised release"):
        load_checked(harness.write_config(tmp_path, folder), ())
