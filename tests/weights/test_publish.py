import pytest

from tests.support import parity
from tests.support.harness import layout, train

MOMENTS = ("after publish", "after snapshot", "after takeweights")
BUCKET = int(0.01 * 2**20)  # the harness's weight_bucket_mb, which is less than the embedding
BROADCAST = {"replica_failover": False, "transport": "gloo"}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("llama", layout(tp=2, pp=2) | {"rollout": {"gpus": 3}}),
        ("qwen3_moe", layout(dp=2, ep=2, overlap_param_gather=True) | {"rollout": {"gpus": 1}} | BROADCAST),
        pytest.param("qwen2", layout(dp=2, tp=2) | {"rollout": {"gpus": 1}}, marks=pytest.mark.thorough),
        ("qwen2", layout(dp=2) | {"rollout": {"gpus": 2}} | BROADCAST),
        pytest.param("qwen3_moe", {"rollout": {"gpus": 2}}, marks=pytest.mark.thorough),
        pytest.param("mixtral", layout(tp=2, sleep_level=2), marks=pytest.mark.thorough),
    ],
)
def test_every_sampler_gets_the_trainers_weights_within_two_buckets(tmp_path, tiny_model, family, settings):
    trace = train(tmp_path, tiny_model(family), True, recipe="grpo", save_steps=1, **settings)
    replicas = trace.config.pool("rollout").gpus
    for version, folder in enumerate([tiny_model(family), trace.checkpoint.with_name("checkpoint-1")]):
        differences = [parity.largest_difference(held, parity.read_weights(folder)) for held in trace.samplers(version)]
        assert differences == [0] * replicas

    for worker in (f"{pool.name}-{rank}" for pool in trace.config.pools for rank in range(pool.gpus)):
        extra = [event["peak"] - event["live"] for event in trace.events(worker) if event["moment"] in MOMENTS]
        assert len(extra) == 2 and max(extra) <= 2 * BUCKET
