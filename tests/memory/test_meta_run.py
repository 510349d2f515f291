"""tools/cost, and the plan beside it. It patches torch for good, so it runs in a process of its own."""

import json
import multiprocessing
import subprocess
import sys
from concurrent.futures import ProcessPoolExecutor

import pytest

from tests.support.cost import agreement, faults, shallow
from tests.support.cost.command import ONE_STAGE
from tests.support.cost.report import describe
from tests.support.harness import ROOT

pytestmark = pytest.mark.slow
NORMS, TOKENS, HIDDEN, VOCAB = 9, 1024, 4096, 151_936
# The most launches and host waits of one microbatch. Lower them with each gain.
LIMITS = {
    "8b": {"train": (2460, 0), "reference": (850, 1)},
    "gkd": {"train": (2000, 0), "teacher": (1010, 2)},
    "30b": {"train": (2900, 13)},  # a wait in each layer of the largest stage, for the experts' counts
}


@pytest.fixture(scope="module")
def apart():
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        yield lambda *call: pool.submit(*call).result(timeout=500)


@pytest.fixture(scope="module")
def count(apart, tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    return lambda *arguments: apart(faults.count, folder, *arguments)


@pytest.fixture(scope="module")
def clean(count):
    return count("none")


def _sum(section, field, kind):
    return sum(each[field] for each in section["operations"] if each["kind"] == kind)


def test_the_counts_equal_a_hand_calculation(clean):
    microbatch = clean["microbatch"]
    weights = 2 * HIDDEN * (4096 + 1024 + 1024 + 4096 + 3 * 12_288) + HIDDEN * VOCAB
    assert _sum(microbatch, "flops", "products") == 6 * TOKENS * weights
    pairs = TOKENS * (TOKENS + 1) // 2
    assert _sum(microbatch, "flops", "attention") == 2 * 7 * 2 * 4096 * pairs  # two layers, of seven products each
    assert microbatch["host_waits"] == microbatch["collectives"] == 0
    assert clean["kept_bytes"] < 1024  # AdamW's step counters are not paged
    assert clean["peak_bytes"] - clean["activation_bytes"] == pytest.approx(18 * (weights + HIDDEN * VOCAB), rel=1e-4)


def test_tensor_parallel_traffic_equals_a_hand_calculation(count):
    operations = count("none", "gpus=2", "tensor_model_parallel_size=2")["microbatch"]["operations"]
    (reduced,) = [each for each in operations if each["name"] == "all-reduce of 2"]
    assert reduced["calls"] == 2 * 4 + 2  # four in each layer, then the embedding's output and the head's gradient
    assert reduced["bytes"] == reduced["calls"] * TOKENS * HIDDEN * 2


@pytest.mark.parametrize(("fault", "field"), [("item", "host_waits"), ("tolist", "host_waits"), ("launch", "launches")])
def test_planted_work_is_counted(count, clean, fault, field):
    assert count(fault)["microbatch"][field] == clean["microbatch"][field] + NORMS


def test_a_planted_leak_is_counted(count, clean):
    found = count("kept")
    for field in ("kept_bytes", "activation_bytes"):
        assert found[field] == clean[field] + NORMS * 2**20


def _calls(section, name):
    return sum(each["calls"] for each in section["operations"] if each["name"].startswith(name))


@pytest.mark.parametrize(("ep", "waits"), [(1, 0), (2, 1), (8, 1)])
def test_an_moe_layer_waits_for_the_device_only_under_ep_and_its_parameters_are_gathered_once(apart, ep, waits):
    phase = apart(shallow.train_phase, "30b", f"{ONE_STAGE} train.expert_model_parallel_size={ep}", 2)
    assert phase["microbatch"]["host_waits"] == 2 * waits
    assert _calls(phase["once_a_step"], "all-gather") == _calls(phase["once_a_step"], "reduce-scatter") > 0


def test_a_layer_with_few_rows_takes_its_experts_gradients_in_one_launch(apart):
    assert _calls(apart(shallow.train_phase, "30b-tp4", "", 2)["microbatch"], "_grouped_mm") == 2 * 6


def test_lora_reads_and_writes_little_more_than_it_must(apart):
    """An input is read twice and its gradient added to. An output is added to, and its gradient read twice."""
    with_lora, without = (apart(shallow.train_phase, "8b-lora", "", 2, on)["microbatch"] for on in (True, False))
    inputs, outputs = 3 * HIDDEN + 12_288, 6144 + 2 * HIDDEN + 2 * 12_288
    least = 2 * 8192 * 2 * (4 * inputs + 4 * outputs)
    assert least < with_lora["memory_bytes"] - without["memory_bytes"] < 1.02 * least


@pytest.mark.thorough
def test_loras_estimated_share_of_a_microbatch(apart):
    with_lora, without = (apart(shallow.train_phase, "8b-lora", "", None, on)["microbatch"] for on in (True, False))
    share = 1 - without["estimated_seconds"] / with_lora["estimated_seconds"]
    print(f"{share:.1%}")
    assert share < 0.08


def test_distillation_forms_each_models_logits_once(apart):
    microbatch = apart(shallow.train_phase, "gkd", "", 2)["microbatch"]
    layers = 2 * HIDDEN * (4096 + 1024 + 1024 + 4096 + 3 * 12_288)
    heads = VOCAB * (3 * HIDDEN + 5120)  # the student's logits and two gradients; the teacher's logits
    assert _sum(microbatch, "flops", "products") == 6 * 8192 * layers / 2 + 2 * 8000 * heads / 2
    assert _calls(microbatch, "_into_divergence_gradient") == 8


@pytest.mark.thorough
def test_a_hybrid_models_launches_do_not_grow_with_its_sequences(apart):
    """A microbatch of 16 sequences, and one of 120."""
    few, many = (
        apart(shallow.train_phase, "qwen3_5_9b_grpo", f"max_length=32 max_completion_length={length}", 4)["microbatch"]
        for length in (512, 64)
    )
    assert few["launches"] == many["launches"] and few["host_waits"] == many["host_waits"] == 0
    assert _calls(few, "delta rule") == _calls(many, "delta rule") == 3 * 2  # in each layer, prompts and completions


IN_CI = [("8b", None), ("gkd", None), ("30b", 1)]  # of the pipeline, only the stage with the most layers
THE_REST = [(name, None) for name in agreement.CASES if (name, None) not in IN_CI]


@pytest.mark.parametrize(
    ("name", "stage"), [*IN_CI, *(pytest.param(*case, marks=pytest.mark.thorough) for case in THE_REST)]
)
def test_the_plan_agrees_at_real_size_and_the_counts_hold(apart, name, stage):
    phases = []
    for rank, (counted, sizes, times) in apart(agreement.compare, name, stage).items():
        phases += counted["phases"].items()
        for part, (found, planned) in sizes.items():
            assert planned == pytest.approx(found, rel=agreement.TOLERANCE), (rank, part)
        for phase, (found, planned) in times.items():
            assert planned == pytest.approx(found, rel=agreement.TIME_TOLERANCE), (rank, phase)
    limits = LIMITS.get(name, {})
    assert limits.keys() <= dict(phases).keys()
    for phase, found in phases:  # of every pipeline stage
        if phase in limits:
            launches, waits = limits[phase]
            assert found["microbatch"]["launches"] <= launches
            assert found["microbatch"]["host_waits"] <= waits
            assert found["kept_bytes"] < 100 * 2**20  # Megatron's one buffer for gathering a sequence


def _cost(*arguments):
    return subprocess.run([sys.executable, ROOT / "tools" / "cost", *arguments], capture_output=True, text=True)


def test_the_command_labels_its_estimates():
    found = json.loads(_cost("0.6b", "max_length=512", "--microbatches", "1", "--json").stdout)
    assert found["assumed"]["per_second"]["product FLOP"] == 700e12
    assert 0 < found["pools"]["train"]["phases"]["train"]["step"]["estimated_mfu"] < 1
    lines = describe(found["pools"], detailed=True).splitlines()
    assert "product FLOP 7e+14" in lines[1]
    timed = [line for line in lines if " ms" in line or "MFU" in line]
    assert timed and all("estimate" in line.lower() for line in timed)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["nothing"], "The cases are"),
        (["0.6b", "--pool", "teacher"], "no teacher"),
        (["0.6b", "--stage", "1"], "last is 0"),
    ],
)
def test_bad_input_names_the_fix(arguments, message):
    done = _cost(*arguments)
    assert done.returncode == 2 and message in done.stderr


def test_the_built_in_sampler_decodes_many_rows_of_8b_with_few_kernels():
    counts = json.loads(_cost("8b-16k", "--decode", "2048").stdout)
    assert counts["rows"] >= 64 and counts["kernels"] < 500 and counts["host waits"] == 1


@pytest.mark.slow
def test_the_built_in_sampler_decodes_deltanet_layers_by_compiled_functions():
    built_in = "rollout.use_vllm=false", "rollout.vllm_tensor_parallel_size=1"
    counts = json.loads(_cost("qwen3_5_9b_grpo", *built_in, "--decode", "128").stdout)
    assert counts["calls"]["compiled _write_token"] == counts["calls"]["products bmm"] == 24  # one for each such layer
    assert counts["kernels"] < 1000 and counts["host waits"] == 1
