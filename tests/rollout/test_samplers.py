"""What both samplers promise, in real workers, on weights that two training steps and publishes have changed."""

import contextlib
import itertools
import re

import numpy as np
import pytest
from msgspec.structs import replace

from suite.batch.groups import Branch, Group
from suite.client.models import Policy
from suite.controller.preflight import load_checked
from suite.losses.likelihood import CrossEntropy
from suite.rpc.messages import Generate, Load, Publish, Request, Sampled
from suite.rpc.startup import Startup
from suite.rpc.workers import Workers
from tests.support import parity, tiny
from tests.support.commands import until
from tests.support.harness import layout, write_config
from tests.support.vllm_env import launcher_for, vllm_python

pytestmark = pytest.mark.slow

STOPS, TEMPERATURE, BUDGET = (2, *range(39, 51)), 0.7, 1024
# The first is longer than a block of vLLM's prefix cache.
PROMPTS = [np.random.RandomState(size).randint(51, 101, size).astype(np.int32) for size in (150, 1, 14)]
REQUESTS = [Request(key, prompt, [(key, n) for n in range(4)], 12 - 4 * key) for key, prompt in enumerate(PROMPTS)]
CASES = {
    "apart": ("qwen3", layout(pp=2) | {"rollout": {"gpus": 2}, "vllm_tensor_parallel_size": 2}),
    "lora": ("llama", dict(tuner_type="lora", lora_rank=4, sleep_level=1, offload_model=True)),
    "moe": ("qwen3_moe", layout(dp=2, ep=2, sleep_level=2, moe_routing_replay=False)),
}


class Rig:
    def __init__(self, config, workers, logs):
        self.config, self.workers, self.logs, self.policy = config, workers, logs, Policy(config, workers, "policy")
        self.reports = []

    def call(self, workers, command):
        return self.workers.wait([self.workers.send(worker, command) for worker in workers], "test", 500, "test")

    def publish(self):
        everything = self.policy.version == 0 or self.config.paging.sleep_level == 2
        self.call(self.workers.of("train", "rollout"), Publish(self.policy.version, everything))

    def start(self, requests, replica=0, pause=()):
        size = self.config.replica_size
        ranks = self.workers.of("rollout")[replica * size : (replica + 1) * size]
        ranks[0].listeners["policy"] = self.reports.append
        return [self.workers.send(rank, Generate(self.policy.version, requests, pause=list(pause))) for rank in ranks]

    def finish(self, calls):
        """The last report, with the results of all."""
        self.workers.wait(calls, "test", 500, "test")
        reports, self.reports[:] = self.reports[:], []
        results = sorted((each for report in reports for each in report.results), key=lambda each: each.key)
        return replace(reports[-1], results=results)

    def generate(self, requests, replica=0):
        return self.finish(self.start(requests, replica))

    def tokens(self, requests, **options):
        return [each.tokens.tolist() for each in completions(self.generate(requests, **options).results)]


def completions(results):
    return [each for sampled in results for each in sampled.completions]


def groups(results):
    return [
        Group(PROMPTS[sampled.key], [Branch(x.tokens, np.ones(len(x.tokens), bool)) for x in sampled.completions])
        for sampled in results
    ]


@contextlib.contextmanager
def trained_rig(case, use_vllm, folder, tiny_model):
    if use_vllm:
        vllm_python()
    family, settings = CASES[case]
    model = tiny_model(family, head_dim=32, num_hidden_layers=2, moe_intermediate_size=32)  # for vLLM's CPU kernels
    settings = settings | {"replica_failover": False}  # one job step, whose weights come by a broadcast
    path = write_config(folder, model, recipe="grpo", beta=0, max_cache_tokens=BUDGET, use_vllm=use_vllm, **settings)
    config, _ = load_checked(path, ())
    with launcher_for(config, folder) as launcher, Workers(config.pools, launcher, folder) as workers:
        rig = Rig(config, workers, folder)
        Startup(config, workers).join()
        rig.call(workers.all, Load({"policy": str(model)}, tiny.VOCAB, None, 2, STOPS))
        for _ in range(2):
            rig.publish()
            rig.policy.train_step(groups(rig.generate(REQUESTS).results), CrossEntropy())
        rig.publish()
        yield rig


def rigs():
    for name, case in itertools.product(["built_in", "vllm"], CASES):
        marks = [pytest.mark.xdist_group(name)]
        if name == "vllm":
            marks.append(pytest.mark.vllm)
        if name == "vllm" and case != "apart":
            marks.append(pytest.mark.thorough)
        yield pytest.param((case, name == "vllm"), id=f"{name}-{case}", marks=marks)


@pytest.fixture(scope="module", params=list(rigs()))
def rig(request, tmp_path_factory, tiny_model):
    with trained_rig(*request.param, tmp_path_factory.mktemp("samplers"), tiny_model) as rig:
        yield rig


def test_log_probabilities_equal_the_trainers_on_the_new_weights(rig):
    results = rig.generate(REQUESTS).results
    sampled = np.concatenate([each.logprobs for each in completions(results)])
    np.testing.assert_allclose(
        sampled, np.concatenate(rig.policy.logprobs(groups(results), temperature=TEMPERATURE)), atol=1e-4
    )
    rig.publish()  # at sleep level 2 the trainer's pass has cost the sampler its weights
    before = parity.logprobs(parity.load(rig.config.model.model), groups(results), TEMPERATURE)
    assert np.abs(sampled - np.concatenate([each.detach() for each in before])).mean() > 0.1, "the weights have moved"


def test_a_sample_follows_from_its_seed_on_any_replica_and_in_any_batch(rig):
    last = rig.config.pool("rollout").gpus // rig.config.replica_size - 1
    together = rig.tokens(REQUESTS)
    alone = [Request(0, request.prompt, [seed], request.max_tokens) for request in REQUESTS for seed in request.seeds]
    assert [rig.tokens([request], replica=last)[0] for request in alone] == together
    assert len(set(map(tuple, rig.tokens([Request(0, PROMPTS[1], [(7, n) for n in range(16)], 12)])))) > 4


def test_stop_tokens_and_each_requests_length_limit_hold(rig):
    limits, ends = (1, 3, 40), set()
    requests = [Request(key, PROMPTS[2], [(9, key, n) for n in range(8)], limit) for key, limit in enumerate(limits)]
    for sampled in rig.generate(requests).results:
        for each in sampled.completions:
            assert not set(each.tokens[:-1]) & set(STOPS) and len(each.tokens) == len(each.logprobs)
            assert each.truncated == (each.tokens[-1] not in STOPS)
            assert (
                len(each.tokens) == limits[sampled.key] if each.truncated else len(each.tokens) <= limits[sampled.key]
            )
            ends.add(each.truncated)
    assert ends == {True, False}


def test_a_request_may_have_its_own_temperature_and_zero_is_greedy(rig):
    temperatures = [0, 1.5, None]
    requests = [Request(key, PROMPTS[1], [(0,), (1,)], 6, temperature=each) for key, each in enumerate(temperatures)]
    results = rig.generate(requests).results
    for sampled, temperature in zip(results, (1, 1.5, TEMPERATURE), strict=True):
        want = rig.policy.logprobs(groups([replace(sampled, key=1)]), temperature=temperature)
        np.testing.assert_allclose(
            np.concatenate([x.logprobs for x in sampled.completions]), np.concatenate(want), atol=1e-4
        )
    greedy, again = results[0].completions
    assert greedy.tokens.tolist() == again.tokens.tolist()
    every_token = [Branch(np.array([token], np.int32), np.ones(1, bool)) for token in range(tiny.VOCAB)]
    assert greedy.tokens[0] == np.concatenate(rig.policy.logprobs([Group(PROMPTS[1], every_token)])).argmax()
    rig.publish()


def test_requests_join_unfinished_ones_and_room_returns(rig):
    want = rig.tokens(REQUESTS)
    assert (idle := rig.generate([])).room == BUDGET and not idle.results
    calls = rig.start(REQUESTS[:1]) + rig.start(REQUESTS[1:])
    rig.workers.wait(calls[:1], "test", 500, "test")
    assert rig.reports[0].room < BUDGET - len(PROMPTS[0])
    last = rig.finish(calls)
    assert last.room == BUDGET and [each.tokens.tolist() for each in completions(last.results)] == want


def test_a_paused_completion_goes_on_under_new_weights(rig):
    """Its first tokens have the log-probabilities of the old weights, and the rest those of the new."""
    request = Request(0, PROMPTS[2], [(0, n) for n in range(8)], 200, watched=True)

    def trainers(completions):
        return rig.policy.logprobs(groups([Sampled(2, [], completions, None)]), temperature=0.7)

    calls = rig.start([request])
    until(lambda: any(report.drafts or report.results for report in rig.reports), pause=0.001)
    before = rig.finish(calls + rig.start([], pause=[0])).results[0].completions
    seeds, paused = zip(*(pair for pair in zip(request.seeds, before, strict=True) if pair[1].paused), strict=True)
    old = trainers(list(paused))
    rig.policy.train_step(groups([Sampled(2, [], before, None)]), CrossEntropy())
    rig.publish()
    after = rig.generate([replace(request, seeds=list(seeds), drawn=list(paused))]).results[0].completions
    for first, whole, earlier, later in zip(paused, after, old, trainers(after), strict=True):
        cut = len(first.tokens)
        assert 0 < cut < len(whole.tokens) <= 200 and whole.tokens[:cut].tolist() == first.tokens.tolist()
        np.testing.assert_allclose(whole.logprobs, [*earlier, *later[cut:]], atol=1e-4)
        assert np.abs(earlier - later[:cut]).max() > 1e-3
    rig.publish()


def test_only_colocated_vllm_falls_asleep_and_it_wakes_its_weights_first(rig):
    log = (rig.logs / f"{rig.config.pool('rollout').name}-0.log").read_text()
    events = re.findall(
        r"suite.worker.role_host: (publish|generate|forward)|fall (asleep)|wake up tags \['(\w+)'\]", log
    )
    seen, step = (
        ["".join(event) for event in events],
        ["weights", "generate", "kv_cache", "forward", "asleep", "publish"],
    )
    if rig.config.uses_vllm and rig.config.paging.sleep_level:
        assert seen[:14] == ["publish", "asleep", *step, *step]
    else:
        assert seen and "asleep" not in seen


@pytest.mark.vllm
def test_two_runs_with_tensor_parallel_vllm_share_a_machine(tmp_path_factory, tiny_model):
    with (
        trained_rig("apart", True, tmp_path_factory.mktemp("first"), tiny_model) as first,
        trained_rig("apart", True, tmp_path_factory.mktemp("second"), tiny_model) as second,
    ):
        assert first.tokens(REQUESTS) == second.tokens(REQUESTS)
