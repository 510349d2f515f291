"""vLLM takes new weights of each hosted family under the stream's names, and then samples as transformers would."""

import json
import os
import pickle
import subprocess

import numpy as np
import pytest
import torch

from suite.batch.groups import Branch, Group
from suite.common.errors import ConfigError
from suite.controller.inputs import read_inputs
from suite.controller.preflight import load_checked
from suite.hosted.model_files import open_weights
from suite.weights.adapters import adapter_names, choose_adapters
from suite.weights.pieces import Piece, Pieces, matrix_shape
from tests.support import hosted, parity, published, vision
from tests.support.harness import ROOT, write_config
from tests.support.vllm_env import VARIABLES, vllm_python

# The sizes that vLLM's CPU kernels take. Those for DeltaNet and for latent attention need bfloat16.
SIZES = dict(head_dim=32, num_hidden_layers=2, hidden_size=64, intermediate_size=64, moe_intermediate_size=32)
DELTA_NET = dict(
    layer_types=["linear_attention", "full_attention"], linear_key_head_dim=64, linear_value_head_dim=64,
    shared_expert_intermediate_size=32,
)  # fmt: skip
M_ROPE = dict(rope_parameters=hosted.M_ROPE | dict(mrope_section=[4, 2, 2]))
WINDOWS = dict(layer_types=["sliding_attention", "full_attention"])
LONG_ROPE = hosted.LONG_ROPE | dict(short_factor=[1.5] * 16, long_factor=[3.0] * 16)
LATENT = dict(kv_lora_rank=512, qk_rope_head_dim=64, head_dim=64, qk_nope_head_dim=32, v_head_dim=32, q_lora_rank=32)
BFLOAT16 = dict(torch_dtype="bfloat16")
# vLLM's backend for CPUs with AMX frees kv_b_proj, and so cannot reload it.
PLAIN_LATENT = dict(vllm_engine_kwargs=dict(attention_backend="CPU_MLA"))
LORA = dict(tuner_type="lora", lora_rank=8)
WHOLE_M_ROPE = dict(rope_parameters=hosted.ROPE | dict(mrope_section=[8, 4, 4]))
TEXTS = [Group(np.random.RandomState(size).randint(51, 101, size).astype(np.int32), []) for size in (40, 2, 14)]
CASES = {
    "qwen3_5_text": ("qwen3_5_text", DELTA_NET | M_ROPE, BFLOAT16),
    "qwen3_5_text-lora": ("qwen3_5_text", DELTA_NET | M_ROPE, BFLOAT16 | LORA),
    "qwen3_5_moe": ("qwen3_5_moe", DELTA_NET | M_ROPE, BFLOAT16 | dict(max_cache_tokens=256)),
    "qwen3_next": ("qwen3_next", DELTA_NET, BFLOAT16),
    "deepseek_v3": ("deepseek_v3", LATENT, BFLOAT16 | PLAIN_LATENT),
    "glm4_moe": ("glm4_moe", {}, {}),
    "gpt_oss": ("gpt_oss", WINDOWS | dict(rope_parameters=hosted.YARN | dict(beta_fast=32.0, beta_slow=1.0)), {}),
    "gemma3": ("gemma3", WINDOWS, {}),
    "gemma3-lora": ("gemma3", WINDOWS, LORA),
    "olmo2": ("olmo2", {}, dict(rope_scaling=dict(rope_type="yarn", factor=2))),
    "olmo3": ("olmo3", WINDOWS, {}),
    "smollm3": ("smollm3", dict(head_dim=32), {}),
    "phi3-lora": ("phi3", dict(hidden_size=128, rope_parameters=LONG_ROPE), LORA | dict(vllm_max_model_len=256)),
    "gemma3-unused-tower": ("gemma3", WINDOWS, {}),
    "gemma3-images": ("gemma3", WINDOWS, {}),
    "idefics3-images": ("idefics3", {}, {}),
    "idefics3-lora-images": ("idefics3", {}, LORA),
    "qwen2_5_vl-images": ("qwen2_5_vl", WHOLE_M_ROPE | dict(hidden_size=128), {}),
    "qwen3_vl-images": ("qwen3_vl", WHOLE_M_ROPE, {}),
    "qwen3_5-images": ("qwen3_5", DELTA_NET | M_ROPE, BFLOAT16),
}


def prepare(folder, case):
    """Write a config, and the weights that a trainer would send. Return transformers' model of them."""
    family, sizes, settings = CASES[case]
    save = published.save_wrapped if family in published.TOWERS else hosted.save_model
    if case.endswith(("images", "tower")):
        save, settings = vision.save_model, settings | dict(dataset=vision.write_rows(folder, "grpo", count=4))
    source = save(folder / "model", family, **SIZES | sizes)
    settings = dict(recipe="grpo", use_vllm=True, device="cpu", moe_routing_replay=False) | settings
    config, models = load_checked(write_config(folder, source, **settings), ())
    prompts = [row.group for row in read_inputs(config).data.train] if case.endswith("images") else TEXTS
    (folder / "prompts.pickle").write_bytes(pickle.dumps(prompts))
    model = models["policy"]
    weights = {name: torch.empty(shape) for name, shape in model.shapes().items()}
    pieces = Pieces(Piece(name, *map(range, matrix_shape(x.shape)), x) for name, x in weights.items())
    open_weights(source, model).load(pieces)

    (source / "config.json").rename(folder / "published.json")
    (source / "config.json").write_text(model.config)  # with the run's RoPE
    reference = (
        parity.load(source)
        if model.tower
        else parity.transformers.AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32)
    )
    (folder / "published.json").replace(source / "config.json")
    if case == "gemma3-images":  # vLLM's CPU kernel is causal within an image too, as transformers is without these
        reference.register_forward_pre_hook(
            lambda _, args, keywords: (args, keywords | {"token_type_ids": None}), with_kwargs=True
        )
    if adapters := choose_adapters(config.lora, model):
        weights |= {name: 0.03 * torch.randn(shape) for name, shape in adapters.shapes().items()}
        for target in adapters.linears:
            down, up = (weights[name] for name in adapter_names(target))
            reference.get_submodule(target).weight.data += adapters.scale * up @ down
    torch.save(weights, folder / "weights.pt")
    return reference, prompts


@pytest.fixture(scope="module")
def engines(request, tmp_path_factory):
    """For each selected case, its folder, reference and prompts. One process runs them all."""
    python = vllm_python()
    names = [item.callspec.params["case"] for item in request.session.items if "engines" in item.fixturenames]
    folders = {name: tmp_path_factory.mktemp(name) for name in names}
    references = {name: prepare(folder, name) for name, folder in folders.items()}
    command = [python, "-m", "tests.support.vllm_families", *(folder / "config.yaml" for folder in folders.values())]
    options = dict(stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, timeout=1500)
    log = subprocess.run(command, cwd=ROOT, env=os.environ | VARIABLES, **options).stdout
    for folder in folders.values():
        (folder / "engine.log").write_text(log.partition(f"--- {folder}")[2].partition("\n--- /")[0] or log)
    return {name: (folders[name], *references[name]) for name in names}


@pytest.mark.slow
@pytest.mark.thorough
@pytest.mark.vllm
@pytest.mark.xdist_group("vllm_families")
@pytest.mark.timeout(1800)
@pytest.mark.parametrize("case", CASES)
def test_vllm_samples_from_the_new_weights(engines, case):
    folder, reference, prompts = engines[case]
    assert (folder / "samples.json").exists(), (folder / "engine.log").read_text()[-1500:]
    keys, completions, logprobs = zip(*json.loads((folder / "samples.json").read_text()), strict=True)
    groups = [
        Group(prompts[key].prefix, [Branch(np.array(tokens), np.ones(len(tokens), bool))], images=prompts[key].images)
        for key, tokens in zip(keys, completions, strict=True)
    ]
    with torch.no_grad():
        gaps = np.abs(np.concatenate(logprobs) - torch.cat(parity.logprobs(reference, groups, 0.7)).numpy())
    print(f"{case}: largest gap {gaps.max():.1e}, median {np.median(gaps):.1e}")
    if CASES[case][2].get("torch_dtype") == "bfloat16":
        assert np.median(gaps) < 0.02  # an expert that swaps on a near tie moves single tokens by more
    else:
        assert gaps.max() < 1e-4


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "settings", "fix"),
    [
        ("phi3", {}, dict(vllm_max_model_len=256)),
        (
            "deepseek_v3",
            LORA,
            dict(
                target_modules=[
                    "down_proj",
                    "gate_proj",
                    "kv_a_proj_with_mqa",
                    "o_proj",
                    "q_a_proj",
                    "q_b_proj",
                    "up_proj",
                ]
            ),
        ),
        ("gpt_oss", LORA | dict(target_parameters=["experts.down_proj"]), dict(target_parameters=[])),
        ("gpt_oss", LORA | dict(modules_to_save=["router"]), dict(modules_to_save=[])),
    ],
    ids=["long_rope", "latent", "experts", "whole"],
)
def test_what_vllm_would_compute_differently_is_refused_with_a_fix(tmp_path, tiny_model, family, settings, fix):
    settings = settings | dict(recipe="grpo", use_vllm=True)
    ((key, value),) = fix.items()
    with pytest.raises(ConfigError) as refusal:
        load_checked(write_config(tmp_path, tiny_model(family), **settings), ())
    assert (f"Set `{key}: {value}`".replace("'", "") if value else f"Remove `{key}`") in str(refusal.value)
    load_checked(write_config(tmp_path, tiny_model(family), **settings | fix), ())


@pytest.mark.slow
def test_adapters_on_a_tower_are_refused(tmp_path):
    path = write_config(tmp_path, vision.saved("idefics3"), recipe="grpo", use_vllm=True, freeze_vit=False, **LORA)
    with pytest.raises(ConfigError, match="no adapters for the tower"):
        load_checked(path, ())
