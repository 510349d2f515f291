"""The built-in sampler on transformers' own layers, against transformers on each whole sequence."""

import numpy as np
import pytest
import torch
import transformers
from msgspec.structs import replace

from suite.batch.groups import Branch, Group
from suite.config.sampling import SamplingSettings
from suite.config.sections import LoraSettings
from suite.device.device import Device
from suite.hosted.build import decoder_layers, read_config
from suite.hosted.cache_probe import cache_shape
from suite.hosted.check import random_model, shallow_copy
from suite.hosted.model_files import open_weights
from suite.hosted.shrink import shrink
from suite.models.families import read_architecture
from suite.models.verdict import Verdict
from suite.rollout.sampler import Sampler, build_network
from suite.rpc.messages import Request
from suite.weights.adapters import adapter_names, choose_adapters
from tests.support import families, hosted, parity, tiny
from tests.support.sampling import generate

CPU = Device(torch.device("cpu"), gpu=False)
STOPS = list(range(2, 10))
TEMPERATURE = 0.6
thorough = pytest.mark.thorough


def requests(count=7):
    """Prompts both shorter than a convolution and longer than a window."""
    random = np.random.RandomState(0)
    sizes = [9, 1, 14, 2, 23, 5, 17][:count]
    return [
        Request(key, random.randint(14, 90, size).astype(np.int32), [(key, n) for n in range(3 - key % 3)], 11 - key)
        for key, size in enumerate(sizes)
    ]


def make_sampler(folder, lora=None, dtype=torch.float32, stops=STOPS, **settings):
    model = read_architecture(folder, traced=True)
    network = build_network(model, lora and choose_adapters(lora, model), dtype, CPU)
    stored = model.shapes()
    open_weights(folder, model).load(piece for piece in network.pieces if piece.name in stored)
    return Sampler(network, SamplingSettings(temperature=TEMPERATURE, **settings), stops, seed=0)


def sample_in_turn(sampler, orders):
    """Requests join while others are decoding."""
    found = [sampled for order in orders for sampled in generate(sampler, [order], steps=order.key % 3)]
    return sorted(found + generate(sampler, []), key=lambda sampled: sampled.key)


def assert_logprobs(reference, orders, found, atol=2e-5):
    groups = [
        Group(order.prompt, [Branch(each.tokens, np.ones(len(each.tokens), bool)) for each in sampled.completions])
        for order, sampled in zip(orders, found, strict=True)
    ]
    with torch.no_grad():
        want = torch.cat(parity.logprobs(reference, groups, TEMPERATURE))
    got = np.concatenate([each.logprobs for sampled in found for each in sampled.completions])
    np.testing.assert_allclose(got, want, atol=atol, rtol=0)


def assert_experts(reference, orders, found):
    chosen = {}
    layers = decoder_layers(reference)
    for number, layer in enumerate(layers):
        for module in layer.modules():
            if hasattr(module, "is_transposed"):
                module.register_forward_pre_hook(lambda _, given, number=number: chosen.update({number: given[1]}))
    for order, sampled in zip(orders, found, strict=True):
        for each in sampled.completions:
            reference(torch.tensor([[*order.prompt, *each.tokens[:-1]]]))
            reported = np.concatenate([sampled.prompt_experts, each.experts])
            assert chosen and reported.shape[1] == len(layers)
            for number, want in chosen.items():
                np.testing.assert_array_equal(np.sort(reported[:, number]), np.sort(want))


MARKS = {"qwen3_5_text": [], "deepseek_v3": [pytest.mark.slow], "gpt_oss": [pytest.mark.slow]}


@pytest.mark.parametrize(
    "family", [pytest.param(name, marks=MARKS.get(name, thorough)) for name in [*hosted.FAMILIES, *tiny.FAMILIES]]
)
def test_log_probabilities_and_experts_are_those_of_transformers(tiny_model, family):
    sampler, orders, reference = make_sampler(tiny_model(family)), requests(), parity.load(tiny_model(family))
    assert sampler.network.model.cache_shape.paged
    found = sample_in_turn(sampler, orders)
    assert_logprobs(reference, orders, found)
    assert any(len({len(each.tokens) for each in sampled.completions}) > 1 for sampled in found), "some leave early"
    if sampler.network.model.experts:
        assert_experts(reference, orders, found)


def test_states_count_towards_the_cache_and_a_small_one_changes_no_sample(tiny_model):
    folder, orders = tiny_model("qwen3_5_text"), requests()
    shape = read_architecture(folder).cache_shape
    # One layer attends, with two heads of 16. Four have 8 states of 8 x 8, and 3 inputs of 128 channels.
    assert (shape.token_bytes(4), shape.row_bytes(4)) == (4 * 2 * 2 * 16, 4 * 4 * (8 * 8 * 8 + 3 * 128))
    budget = 3 * shape.row_tokens(4)
    sampler, found = make_sampler(folder, max_cache_tokens=budget), []
    generate(sampler, orders, steps=0)
    while sampler.busy:
        cache = sampler._cache
        tensors = [*cache.states.values(), *(memory for layer in cache._layers for memory in layer)]
        assert sum(tensor.nbytes for tensor in tensors) <= budget * shape.token_bytes(4)
        found += generate(sampler, [], steps=1)
    found.sort(key=lambda sampled: sampled.key)
    assert_logprobs(parity.load(folder), orders, found)
    for got, want in zip(found, generate(make_sampler(folder), orders), strict=True):
        assert [each.tokens.tolist() for each in got.completions] == [each.tokens.tolist() for each in want.completions]


@pytest.mark.slow
def test_latent_attention_caches_its_latent_and_takes_adapters(tiny_model):
    folder, orders = tiny_model("deepseek_v3"), requests(4)
    lora = LoraSettings(tuner_type="lora", lora_rank=4, target_parameters=["experts.gate_up_proj", "experts.down_proj"])
    sampler, reference = make_sampler(folder, lora), parity.load(folder)
    assert sampler.network.model.cache_shape.token_bytes(2) == 5 * (16 + 8) * 2

    adapters = choose_adapters(lora, sampler.network.model)
    assert any(module.endswith("kv_b_proj") for module in adapters.linears)
    torch.manual_seed(0)
    factors = {name: 0.03 * torch.randn(shape) for name, shape in adapters.shapes().items()}
    for name, factor in factors.items():
        sampler.network.pieces.write(name, 0, factor)
    for target in [*adapters.linears, *adapters.experts]:
        weight = reference.get_parameter(target if target in adapters.experts else f"{target}.weight").data
        down, up = (factors[name].unflatten(0, (*weight.shape[:-2], -1)) for name in adapter_names(target))
        weight += adapters.scale * up @ down
    assert_logprobs(reference, orders, sample_in_turn(sampler, orders))


BY_LENGTH = {
    "phi3": dict(original_max_position_embeddings=12),
    "olmo2": dict(max_position_embeddings=12, rope_parameters=hosted.ROPE | dict(rope_type="dynamic", factor=4.0)),
}


@pytest.mark.slow
@pytest.mark.parametrize("family", ["phi3", pytest.param("olmo2", marks=thorough)])
def test_rope_takes_the_length_that_each_sequence_may_reach(tmp_path, family):
    """They reach 20, 11, 23 and 10 tokens, side by side."""
    folder, orders = hosted.save_model(tmp_path, family, **BY_LENGTH[family]), requests(4)
    found = sample_in_turn(make_sampler(folder, stops=()), orders)
    for order, sampled in zip(orders, found, strict=True):
        assert_logprobs(parity.load(folder), [order], [sampled])  # dynamic RoPE remembers the longest sequence


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "changes"),
    [
        ("gemma2", dict(final_logit_softcapping=1.5, attn_logit_softcapping=0.5)),
        pytest.param("cohere", dict(logit_scale=0.4), marks=thorough),
        pytest.param("phi", {}, marks=thorough),
    ],
    ids=["caps", "scale", "bias"],
)
def test_what_is_done_to_the_logits_reaches_the_sampler(tiny_model, family, changes):
    folder, orders = tiny_model(family, **changes), requests(3)
    reference = parity.load(folder)
    reference.set_attn_implementation("eager")  # SDPA leaves the cap out
    assert_logprobs(reference, orders, sample_in_turn(make_sampler(folder), orders))


@pytest.mark.slow
def test_routers_stay_float32_in_a_bfloat16_sampler(tiny_model):
    folder, orders = tiny_model("deepseek_v3"), requests(3)
    sampler, weights = make_sampler(folder, dtype=torch.bfloat16), parity.read_weights(folder)
    routers = [piece for piece in sampler.network.pieces if ".mlp.gate." in piece.name]
    assert len(routers) == 2 * 4
    assert all(torch.equal(piece.data.flatten(), weights[piece.name].flatten()) for piece in routers)
    found = sample_in_turn(sampler, orders)
    reference = parity.load(folder)
    groups = [
        Group(
            order.prompt,
            [Branch(each.tokens, np.ones(len(each.tokens), bool), each.experts) for each in sampled.completions],
            sampled.prompt_experts,
        )
        for order, sampled in zip(orders, found, strict=True)
    ]
    parity.replay_experts(reference, groups)
    assert_logprobs(reference, orders, found, atol=0.1)


def save_shrunken(folder, kind):
    """Of transformers' default config."""
    config = shrink(read_config(families.default_fields(kind)))
    shallow_copy(random_model(config)).save_pretrained(folder)
    return folder


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "keeps"),
    [
        ("nemotron_h", "own cache"),
        pytest.param("llama4_text", "own cache", marks=thorough),
        pytest.param("glm_moe_dsa", "own cache", marks=thorough),
        pytest.param("bloom", "own cache", marks=thorough),
        pytest.param("gemma4_text", "pages", marks=thorough),
        pytest.param("gpt2", "pages", marks=thorough),
        pytest.param("rwkv", "tokens", marks=thorough),
    ],
)
def test_other_models_sample_with_whatever_cache_is_exact(tmp_path, kind, keeps):
    folder = save_shrunken(tmp_path, kind)
    sampler = make_sampler(folder)
    shape = sampler.network.model.cache_shape
    assert ("pages" if shape.paged else "tokens" if shape.own_cache_problem else "own cache") == keeps, shape.notice
    orders = [replace(order, prompt=order.prompt % 50) for order in requests(3)]
    found = sample_in_turn(sampler, orders)
    reference = transformers.AutoModelForCausalLM.from_pretrained(folder, attn_implementation="eager")
    assert_logprobs(reference, orders, found)
    if sampler.network.reports_experts:
        assert_experts(reference, orders, found)
    else:
        assert all(each.experts is None for sampled in found for each in sampled.completions)


@pytest.mark.slow
@thorough
def test_a_cache_that_changes_the_logits_is_not_used(tmp_path, monkeypatch):
    update = transformers.DynamicCache.update

    def halving(self, k, v, *more, **keywords):
        return update(self, k, v / 2, *more, **keywords)

    monkeypatch.setattr(transformers.DynamicCache, "update", halving)
    config = read_config(families.default_fields("bloom"))
    assert "changes its logits" in cache_shape(config, Verdict("eager")).notice
