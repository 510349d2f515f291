"""tools/cost, and the plan beside it. It patches torch for good, so it runs in a process of its own."""

import json
import multiprocessing
import subprocess
import sys
from concurrent.futures import ProcessPoolExecutor

import pytest

from tests.support.cost import agreement, faults
from tests.support.cost.report import describe
from tests.support.harness import ROOT

pytestmark = pytest.mark.slow
NORMS, TOKENS, HIDDEN, VOCAB = 9, 1024, 4096, 151_936
# The most launches and host waits of one microbatch. Lower them with each gain.
LIMITS = {
    "8b": {"train": (2750, 0), "reference": (920, 1)},
    "gkd": {"train": (2400, 0), "teacher": (1130, 2)},
    "30b": {"train": (6100, 3 * 48)},  # in each layer, one for the experts' counts and two in 0.16's masked_select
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


@pytest.mark.parametrize(
    "name", [name if name in LIMITS else pytest.param(name, marks=pytest.mark.thorough) for name in agreement.CASES]
)
def test_the_plan_agrees_at_real_size_and_the_counts_hold(apart, name):
    phases = {}
    for rank, (counted, sizes, times) in apart(agreement.compare, name).items():
        phases |= counted["phases"]
        for part, (found, planned) in sizes.items():
            assert planned == pytest.approx(found, rel=agreement.TOLERANCE), (rank, part)
        for phase, (found, planned) in times.items():
            assert planned == pytest.approx(found, rel=agreement.TIME_TOLERANCE), (rank, phase)
    for phase, (launches, waits) in LIMITS.get(name, {}).items():
        assert phases[phase]["microbatch"]["launches"] <= launches
        assert phases[phase]["microbatch"]["host_waits"] <= waits
        assert phases[phase]["kept_bytes"] < 100 * 2**20  # Megatron's one buffer for gathering a sequence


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
