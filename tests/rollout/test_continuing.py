"""Completions that pause or make room, and turns that go on from a kept cache."""

import numpy as np
import pytest
import torch
from msgspec.structs import replace

from suite.batch.groups import Branch, Group
from suite.rpc.messages import Request
from tests.rollout import test_hosted_sampler, test_sampler
from tests.rollout.test_hosted_sampler import TEMPERATURE, assert_experts, assert_logprobs, requests
from tests.support import parity, tiny
from tests.support.sampling import generate

FAMILIES = [
    "llama",
    "mistral",
    "qwen3_moe",
    pytest.param("qwen3_5_text", marks=pytest.mark.slow),
    pytest.param("deepseek_v3", marks=pytest.mark.slow),
    pytest.param("gpt_oss", marks=pytest.mark.thorough),
]


def make_sampler(folder, family, stops=(2, 3, 4), **settings):
    kind = test_sampler if family in tiny.FAMILIES else test_hosted_sampler
    return kind.make_sampler(folder, stops=stops, **settings)


def logprobs(folder, prompt, tokens):
    with torch.no_grad():
        group = Group(prompt, [Branch(tokens, np.ones(len(tokens), bool))])
        return parity.logprobs(parity.load(folder), [group], TEMPERATURE)[0].numpy()


@pytest.mark.parametrize("family", FAMILIES)
def test_each_token_has_the_log_probability_of_the_weights_that_drew_it(tiny_model, family):
    old, new, orders = tiny_model(family), tiny_model(family, seed=1), requests(4)
    sampler = make_sampler(old, family)
    generate(sampler, orders[:3], steps=2)
    early = generate(sampler, orders[3:], steps=2)
    sampler.add([unstarted := replace(orders[0], key=9)])
    sampler.pause(set(sampler.pending.open))
    paused = {each.key: each.completions for each in early + sampler.pending.collect()}
    assert not sampler.busy and not any(len(each.tokens) for each in paused[9])

    spanning = 0
    for order in [*orders, unstarted]:
        if not (unfinished := [pair for pair in zip(order.seeds, paused[order.key], strict=True) if pair[1].paused]):
            continue
        seeds, drawn = zip(*unfinished, strict=True)
        (sampled,) = generate(make_sampler(new, family), [replace(order, seeds=list(seeds), drawn=list(drawn))])
        for before, after in zip(drawn, sampled.completions, strict=True):
            cut = len(before.tokens)
            assert after.tokens[:cut].tolist() == before.tokens.tolist() and not after.paused
            want = [*logprobs(old, order.prompt, after.tokens)[:cut], *logprobs(new, order.prompt, after.tokens)[cut:]]
            np.testing.assert_allclose(after.logprobs, want, atol=2e-5)
            spanning += cut > 0
    assert spanning > 4


@pytest.mark.parametrize("family", FAMILIES)
def test_completions_that_outgrow_the_cache_wait_and_are_sampled_as_if_they_had_not(tiny_model, family, monkeypatch):
    folder, orders = tiny_model(family), [replace(each, max_tokens=40) for each in requests(3)]
    want = generate(roomy := make_sampler(folder, family, stops=()), orders)
    monkeypatch.setattr("suite.rollout.schedule.growth", lambda limit: 1)
    states = roomy.network.model.cache_shape.row_tokens(4)
    sampler, waits = make_sampler(folder, family, stops=(), max_cache_tokens=60 + 3 * states), []
    sampler.add(orders)
    put_back = sampler._schedule.put_back
    monkeypatch.setattr(sampler._schedule, "put_back", lambda *given: waits.append(given) or put_back(*given))
    found = generate(sampler)
    assert waits
    for got, alone in zip(found, want, strict=True):
        assert [each.tokens.tolist() for each in got.completions] == [
            each.tokens.tolist() for each in alone.completions
        ]
    assert_logprobs(parity.load(folder), orders, found)
    if sampler.network.model.experts:
        assert_experts(parity.load(folder), orders, found)


@pytest.mark.parametrize("family", FAMILIES)
def test_a_next_turn_reads_only_what_is_new(tiny_model, family, monkeypatch):
    folder, random = tiny_model(family), np.random.RandomState(0)
    sampler, read = make_sampler(folder, family), []
    prefill = sampler.network.prefill
    monkeypatch.setattr(sampler.network, "prefill", lambda *given: read.extend(given[1].sizes) or prefill(*given))
    turns = {each.key: replace(each, is_turn=True, max_tokens=5) for each in requests(2)}
    for number in range(1, 3):
        following = {}
        for sampled in generate(sampler, turns.values()):
            for sample, completion in zip(sampled.samples, sampled.completions, strict=True):
                prompt = turns[sampled.key].prompt
                np.testing.assert_allclose(completion.logprobs, logprobs(folder, prompt, completion.tokens), atol=2e-5)
                reply = random.randint(14, 90, 1 + 4 * sample).astype(np.int32)
                key, longer = 10 * number + len(following), np.concatenate([prompt, completion.tokens, reply])
                following[key] = Request(key, longer, [(key,)], 5, is_turn=True, after=(sampled.key, sample))
        assert number == 1 or sorted(read) == [2, 2, 6, 6, 10]
        turns, read[:] = following, []
    sampler.forget()
    first = next(iter(turns.values()))
    generate(sampler, [first])
    assert read == [len(first.prompt)] and sampler._turns.nbytes > 0

    (sampled,) = generate(sampler, [again := replace(first, key=99, after=None)])
    longer = np.concatenate([again.prompt, sampled.completions[0].tokens, [20, 21]]).astype(np.int32)
    generate(sampler, [Request(100, longer, [(1,)], 5, is_turn=True, after=(99, 0))])
    assert read[-1] == 3, "the turn's last token, and the reply"


def test_paused_turns_are_not_copied_out_of_the_cache(tiny_model):
    """An update pauses all at once. Their copies, each with the whole prompt, could exceed the GPU's memory."""
    sampler = test_sampler.make_sampler(tiny_model(), stops=())
    generate(sampler, [replace(test_sampler.REQUESTS[0], max_tokens=9, is_turn=True)], steps=2)
    sampler.pause(set(sampler.pending.open))
    assert sampler.pending.collect() and not sampler._turns.nbytes


def test_a_turn_is_returned_as_soon_as_it_ends(tiny_model):
    sampler, steps = test_sampler.make_sampler(tiny_model()), {}
    sampler.add([replace(test_sampler.REQUESTS[0], seeds=[(n,) for n in range(20)], is_turn=True)])
    for step in range(1, 13):
        for sampled in generate(sampler, steps=1):
            steps[step] = {len(each.tokens) for each in sampled.completions}
    assert len(steps) > 1 and all(lengths == {step} for step, lengths in steps.items())
