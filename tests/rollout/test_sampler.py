import numpy as np
import pytest
import torch

from suite.batch.groups import Branch, Group, branches
from suite.config.sampling import SamplingSettings
from suite.device.device import Device
from suite.models.families import read_architecture
from suite.rollout.kv_cache import Cache
from suite.rollout.sampler import Sampler, build_network
from suite.rpc.messages import Request
from tests.support import parity, tiny
from tests.support.harness import train
from tests.support.sampling import generate

STOPS = list(range(2, 14))
PROMPTS = [np.arange(20, 20 + size, dtype=np.int32) for size in (9, 1, 14)]


def requests(stream=(0, 1)):
    samples = zip(PROMPTS, (range(5), range(5, 7), range(7, 12)), strict=True)
    return [Request(own[0], prompt, [(*stream, index) for index in own], 12) for prompt, own in samples]


REQUESTS = requests()


def make_sampler(folder, seed=0, stops=STOPS, **settings):
    network = build_network(read_architecture(folder), None, torch.float32, Device(torch.device("cpu"), gpu=False))
    for name, weight in parity.read_weights(folder).items():
        network.pieces.write(name, 0, weight.view(len(weight), -1))
    return Sampler(
        network, SamplingSettings(**{"temperature": 0.6, "max_completion_length": 12} | settings), stops, seed
    )


def tokens(sampler, requests=REQUESTS):
    return [each.tokens.tolist() for sampled in generate(sampler, requests) for each in sampled.completions]


def check_logprobs(folder, prompts, results):
    completions = [each for sampled in results for each in sampled.completions]
    groups = [
        Group(prompt, [Branch(each.tokens, np.ones(len(each.tokens), bool)) for each in sampled.completions])
        for prompt, sampled in zip(prompts, results, strict=True)
    ]
    for each, want in zip(completions, parity.logprobs(parity.load(folder), groups, 0.6), strict=True):
        np.testing.assert_allclose(each.logprobs, want.detach(), atol=2e-5)
    return completions


@pytest.mark.parametrize(("family", "settings"), [*((family, {}) for family in tiny.FAMILIES), ("llama", {"top_k": 2})])
def test_log_probabilities_are_those_of_transformers_full_softmax(tiny_model, family, settings):
    results = generate(make_sampler(tiny_model(family), **settings), REQUESTS)
    completions = check_logprobs(tiny_model(family), PROMPTS, results)
    for each in completions:
        assert not set(each.tokens[:-1]) & set(STOPS)
        assert each.truncated == (each.tokens[-1] not in STOPS) and (len(each.tokens) == 12 or not each.truncated)
    assert len({len(each.tokens) for each in completions}) > 1, "some samples must leave the batch early"


def test_a_sample_depends_on_seed_stream_and_index_but_not_on_its_batch(tiny_model):
    together = tokens(make_sampler(tiny_model()))
    alone = [Request(seed[-1], request.prompt, [seed], 12) for request in REQUESTS for seed in request.seeds]
    assert tokens(make_sampler(tiny_model(), max_cache_tokens=1), alone) == together
    assert len(set(map(tuple, together))) == len(together)
    assert together != tokens(make_sampler(tiny_model()), requests((0, 2)))
    assert together != tokens(make_sampler(tiny_model(), seed=1))


def test_a_prompt_is_computed_once_and_finished_samples_leave(tiny_model, monkeypatch):
    sampler, computed = make_sampler(tiny_model()), []
    hidden = sampler.network.hidden
    monkeypatch.setattr(sampler.network, "hidden", lambda ids, *rest: computed.append(len(ids)) or hidden(ids, *rest))
    lengths = list(map(len, tokens(sampler)))
    assert computed == [24, *(sum(length > place for length in lengths) for place in range(1, max(lengths)))]
    assert sampler._cache.capacity == 0, "an idle sampler holds no cache"


@pytest.mark.parametrize(("family", "budget"), [("llama", 1), ("mistral", 70), ("qwen3_moe", 130), ("qwen2", 300)])
@pytest.mark.slow
def test_requests_that_join_late_or_wait_for_room_are_sampled_as_if_alone(tiny_model, family, budget):
    random = np.random.RandomState(budget)
    orders = [
        Request(key, random.randint(14, 90, random.randint(1, 30)), [(key, n) for n in range(1 + key % 4)], 1 + key)
        for key in range(14)
    ]
    sampler, found = make_sampler(tiny_model(family), max_cache_tokens=budget), []
    for first in range(0, len(orders), 2):
        found += generate(sampler, orders[first : first + 2], steps=first % 3 * 2)
        assert sampler._cache.capacity * sampler._schedule.page <= max(budget, 29 + 14)
    found += generate(sampler, [])
    assert sorted(sampled.key for sampled in found) == list(range(len(orders))) and not sampler.busy
    for got in found:
        [want] = generate(sampler, [orders[got.key]])
        np.testing.assert_array_equal(got.prompt_experts, want.prompt_experts)
        for a, b in zip(got.completions, want.completions, strict=True):
            assert a.tokens.tolist() == b.tokens.tolist() and len(a.tokens) <= orders[got.key].max_tokens
            np.testing.assert_array_equal(a.experts, b.experts)
    check_logprobs(tiny_model(family), [orders[got.key].prompt for got in found], found)


def test_a_waiting_request_starts_as_soon_as_a_sample_leaves_room(tiny_model):
    sampler = make_sampler(tiny_model(), stops=(), max_cache_tokens=40)
    short, long, late = (Request(key, PROMPTS[0], [(key,)], limit) for key, limit in enumerate((2, 12, 3)))
    assert generate(sampler, [], steps=0) == [] and sampler.room == 40
    assert generate(sampler, [short, long, late], steps=0) == [] and sampler.room == 40 - 11 - 21 - 12
    ended = {step: (sampled.key, sampler.room) for step in range(1, 14) for sampled in generate(sampler, [], 1)}
    assert ended == {2: (0, 7), 5: (2, 19), 12: (1, 40)}


@pytest.mark.parametrize("settings", [{}, {"top_k": 3}, {"top_p": 0.5}, {"top_k": 8, "top_p": 0.7}])
def test_tokens_follow_transformers_distribution(tiny_model, settings):
    from transformers import TopKLogitsWarper, TopPLogitsWarper

    logits = parity.load(tiny_model())(torch.from_numpy(PROMPTS[0]).long()[None]).logits[:, -1].detach() / 0.6
    logits = TopPLogitsWarper(settings.get("top_p", 1.0))(
        None, TopKLogitsWarper(settings.get("top_k", 999))(None, logits)
    )
    want, count = logits.softmax(-1)[0].numpy(), 3000
    drawn = tokens(
        make_sampler(tiny_model(), max_completion_length=1, **settings),
        [Request(0, PROMPTS[0], [(n,) for n in range(count)], 1)],
    )
    shares = np.bincount(np.ravel(drawn), minlength=len(want)) / count
    assert (np.abs(shares - want) <= 4.5 * np.sqrt(want / count)).all()


def test_the_grouped_product_mixes_experts_as_the_plain_one_does(tiny_model, monkeypatch):
    """torch has the GPU's kernel on a CPU too."""
    sampler = make_sampler(tiny_model("qwen3_moe"))
    monkeypatch.setattr("suite.rollout.network.has_fast_kernels", lambda tensor: True)
    monkeypatch.delattr("suite.device.kernels.plain_linear")
    check_logprobs(tiny_model("qwen3_moe"), PROMPTS, generate(sampler, REQUESTS))


@pytest.mark.slow
def test_the_host_waits_once_per_token_whatever_the_depth_and_the_batch(tmp_path, tiny_model):
    for layers, rows in ((2, 8), (5, 32)):
        settings = dict(recipe="grpo", train_iters=1, beta=0, global_batch_size=rows)
        trace = train(tmp_path / str(layers), tiny_model(num_hidden_layers=layers), True, False, **settings)
        longest = max(len(branch.tokens) for branch in branches(trace.steps[0][0]))
        assert [event["syncs"] for event in trace.events() if event["moment"] == "after generate"] == [longest]


def test_bfloat16_decoding_keeps_large_attention_scores_apart(tiny_model):
    """Qwen2's key biases put every score near 1000, where 16 bits would round them to multiples of 4 or 8."""
    model, device = read_architecture(tiny_model()), Device(torch.device("cpu"), gpu=False)
    torch.manual_seed(0)
    q, k, v = (torch.randn(size, heads, 8).bfloat16() for size, heads in ((1, 8), (7, 2), (7, 2)))
    q[..., 0], k[..., 0] = 8, 150
    cache = Cache(model.cache_shape, torch.bfloat16, device, page=4)
    cache.resize(3)
    cache.add(np.array([6]), np.array([1]), np.array([7]))(0, k[:6], v[:6])
    cache.advance()
    want = torch.nn.functional.scaled_dot_product_attention(
        *(x.double().transpose(0, 1) for x in (q, k, v)), enable_gqa=True
    )
    torch.testing.assert_close(cache.attend(0, q, k[6:], v[6:]).double(), want.transpose(0, 1), atol=0.02, rtol=0)


def test_drawing_a_few_rows_at_a_time_changes_no_sample(tiny_model, monkeypatch):
    together = tokens(make_sampler(tiny_model()))
    monkeypatch.setattr("suite.rollout.sampler.DRAW_ROWS", 5)
    assert tokens(make_sampler(tiny_model())) == together
