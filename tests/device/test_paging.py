"""Under the strict check, `live` counts every byte on the device, whoever holds it."""

import pytest

from suite.models.families import read_architecture
from tests.support import parity
from tests.support.harness import layout, train

POLICY, SAMPLER = {"weights", "frozen weights"}, {"sampler weights", "sampler frozen weights"}
OPTIMIZER = {"main weights", "optimizer state"}
NEEDS = {
    "generate": SAMPLER,
    "after generate": SAMPLER,
    "after reference": {"reference weights"},
    "backward": POLICY | {"gradients"},
    "update": POLICY | {"gradients"} | OPTIMIZER,
    "after publish": POLICY | SAMPLER,
    "after save": {"weights"},
}
SMALL_TENSORS = 4000  # bytes: RoPE's frequencies, and a step counter per parameter
THOROUGH = [pytest.mark.slow, pytest.mark.thorough]


@pytest.mark.parametrize(
    "settings",
    [
        dict(sleep_level=1),
        pytest.param(dict(sleep_level=2, torch_dtype="bfloat16"), marks=THOROUGH),
        pytest.param(dict(sleep_level=1, tuner_type="lora"), marks=THOROUGH),
        pytest.param(dict(sleep_level=2, tuner_type="lora"), marks=THOROUGH),
    ],
    ids=str,
)
@pytest.mark.slow
def test_parts_not_in_use_leave_the_device_and_the_result_is_unchanged(tmp_path, tiny_model, settings):
    common = settings | dict(recipe="grpo", train_iters=3, save_steps=1, split_dataset_ratio=0.2)
    paged = train(tmp_path / "paged", tiny_model(), True, offload_model=True, offload_optimizer=True, **common)
    resident = train(tmp_path / "resident", tiny_model(), **common | dict(sleep_level=0))

    assert paged.completions == resident.completions and paged.column("loss") == resident.column("loss")
    assert parity.largest_difference(*(parity.read_weights(run.checkpoint) for run in (paged, resident))) == 0

    needs = NEEDS | ({"after reference": POLICY} if "tuner_type" in settings else {})
    events = [event for event in paged.events() if event["moment"] in needs]
    assert {event["moment"] for event in events} == needs.keys()
    for event in events:
        assert {name for name, size in event["parts"].items() if size} <= needs[event["moment"]], event
        assert 0 <= event["live"] - sum(event["parts"].values()) < SMALL_TENSORS, event

    saves = [event["host"] for event in events if event["moment"] == "after save"]
    assert saves[1] == saves[2], "host buffers are allocated once"
    assert max(size for _, size in saves[2]) == 2**14  # offload_bucket_mb, rounded down to a power of two


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("qwen2", dict(tuner_type="lora")),
        pytest.param("mixtral", layout(dp=2, overlap_param_gather=True), marks=THOROUGH),
    ],
)
@pytest.mark.slow
def test_a_sampler_on_the_trainers_own_weights_samples_like_one_with_a_copy(tmp_path, tiny_model, family, settings):
    common = settings | dict(recipe="grpo", offload_model=True, offload_optimizer=True, beta=0)
    sharing = train(tmp_path / "sharing", tiny_model(family), True, **common)
    copying = train(tmp_path / "copying", tiny_model(family), sleep_level=1, **common)
    assert sharing.completions == copying.completions and max(sharing.column("logprob_gap")) < 1e-4
    first, *later = (event for event in sharing.events() if event["moment"] == "after generate")
    assert 0 <= first["live"] - sum(first["parts"].values()) < SMALL_TENSORS
    assert all({name for name, size in event["parts"].items() if size} <= POLICY for event in (first, *later))


def test_the_parts_have_the_sizes_that_the_arithmetic_gives(tmp_path, tiny_model):
    parts = train(tmp_path, tiny_model(), recipe="grpo", torch_dtype="bfloat16", train_iters=1).events()[-1]["parts"]
    count = read_architecture(tiny_model()).parameters
    widths = {
        "weights": 2,
        "gradients": 4,
        "main weights": 4,
        "optimizer state": 8,
        "reference weights": 2,
    }
    assert {name: size / count for name, size in parts.items() if size} == pytest.approx(widths, rel=0.02)


@pytest.mark.parametrize("offload", [False, True])
def test_a_step_at_learning_rate_zero_leaves_bfloat16_weights_alone(tmp_path, tiny_model, offload):
    trace = train(
        tmp_path, tiny_model(), torch_dtype="bfloat16", lr=0, offload_model=offload, offload_optimizer=offload
    )
    rounded = {name: weight.bfloat16().float() for name, weight in parity.read_weights(tiny_model()).items()}
    assert parity.largest_difference(parity.read_weights(trace.checkpoint), rounded) == 0
