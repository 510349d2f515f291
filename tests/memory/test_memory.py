import json
import math
import os
import shutil
import sys
from pathlib import Path

import pytest

import hetsuite as api
from launchers.submit.plan import describe
from suite.config.sections import Layout, LoraSettings
from suite.config.slurm import SlurmSettings
from suite.controller.preflight import load_checked
from suite.device.flops import peak_flops
from suite.memory.footprint import Footprint
from suite.memory.gpus import sizes_of
from suite.memory.host_memory import host_bytes
from suite.memory.pinned import in_buckets, sleeping_vllm
from suite.models.families import read_architecture
from suite.weights.adapters import choose_adapters
from tests.support import real_size
from tests.support.commands import hetsuite
from tests.support.harness import SAMPLE_DATA
from tests.support.memory import TOLERANCE, compare

GIB = 2**30
SFT = "model: Qwen/Qwen3-8B\ndataset: org/rows\nmax_length: 4096\nglobal_batch_size: 256\nslurm: {gpu_type: h100}\n"
GRPO = SFT + "recipe: grpo\nreward_funcs: [accuracy, format]\n"
BILLIONS = {"Qwen/Qwen3-8B": 8.19, "Qwen/Qwen3-32B": 32.8, "Qwen/Qwen3-30B-A3B": 30.5}  # as their makers state


@pytest.fixture
def plan(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    real_size.write_models(tmp_path)

    def plan(text, *overrides):
        Path("run.yaml").write_text(text)
        return api.plan("run.yaml", *overrides)

    return plan


@pytest.mark.slow
@pytest.mark.parametrize(
    "name", ["sft-pp2", "moe-tp2-ep2-recompute", "dpo-lora", "grpo-paged", "grpo-apart", "gkd-paged"]
)
def test_the_estimate_is_near_the_measured_peak(tmp_path, name):
    for pool, phases in compare(tmp_path, name).items():
        assert len(phases) > 2
        for phase, (measured, estimated) in phases.items():
            assert estimated == pytest.approx(measured, rel=TOLERANCE), (pool, phase)


@pytest.mark.parametrize("name", BILLIONS)
def test_the_ranks_shares_add_up_to_the_model(plan, name):
    model, lora = read_architecture(Path(name)), LoraSettings(tuner_type="lora")
    assert model.parameters / 1e9 == pytest.approx(BILLIONS[name], rel=2e-3)
    layout = Layout(tensor_model_parallel_size=2, pipeline_model_parallel_size=5, expert_model_parallel_size=2)
    stages = [Footprint(model, 2, True, layout, stage) for stage in range(5)]
    assert 2 * sum(stage.parameters for stage in stages) == pytest.approx(model.parameters, rel=1e-3)
    assert 8 * sum(stage.optimized(40) for stage in stages) == pytest.approx(model.parameters, rel=1e-3)
    adapters = sum(map(math.prod, choose_adapters(lora, model).shapes().values()))
    assert Footprint(model, 2, True, Layout(), lora=lora).trained == adapters


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (SFT + "gpus: 1", "train.gpus="),
        (SFT + "gpus: 8\nmicro_batch_size: 4", "train."),
        (SFT.replace("4096", "32768") + "train: {gpus: 8, tensor_model_parallel_size: 1}", "train."),
        (SFT.replace("8B", "32B") + "train: {gpus: 4, nnodes: 1}", "train.nnodes="),
        (SFT.replace("8B", "30B-A3B") + "gpus: 16", "train.expert_model_parallel_size="),
        (GRPO.replace("8B", "32B") + "gpus: 4", "colocate_groups=[[train,rollout]]"),
        (GRPO + "gpus: 8\ntensor_model_parallel_size: 2\noffload_optimizer: false\noffload_model: false\n"
         "sleep_level: 0\nmax_tokens_per_microbatch: 16384", "train."),
        (GRPO.replace("8B", "32B") + "tuner_type: lora\ntrain: {gpus: 8, tensor_model_parallel_size: 8}\n"
         "rollout: {gpus: 4, slurm: {gpu_type: l40s}}", "rollout.vllm_tensor_parallel_size=4"),
        (SFT + "recipe: gkd\nlmbda: 0\ntrain: {gpus: 8, tensor_model_parallel_size: 4}\n"
         "teacher: {model: Qwen/Qwen3-32B, gpus: 1, slurm: {gpu_type: a40}}", "teacher.gpus=2"),
        (GRPO.replace("8B", "32B") + "tuner_type: lora\ngpus: 8\ntensor_model_parallel_size: 8\nuse_vllm: true\n"
         "vllm_tensor_parallel_size: 2\nvllm_gpu_memory_utilization: 0.4", "of its share of the GPU"),
        (SFT + "recipe: gkd\nlmbda: 0\ntrain: {gpus: 8, tensor_model_parallel_size: 4}\n"
         "teachers: {big: {model: Qwen/Qwen3-32B, gpus: 1, slurm: {gpu_type: a40}}}", "teachers.big.gpus=2"),
        (GRPO + "gpus: 16\ntensor_model_parallel_size: 4\n"
         "judge: {model: Qwen/Qwen3-32B, gpus: 2, slurm: {gpu_type: a40}}", "judge.vllm_tensor_parallel_size=4"),
    ],
    ids=range(12),
)  # fmt: skip
def test_the_suggestion_fits(plan, text, expected):
    before = plan(text)
    (estimate,) = [pool["memory"] for pool in before["pools"] if pool["memory"]["warning"]]
    assert expected in estimate["warning"]
    assert f"Warning: {estimate['warning']}" in describe(before)
    for pool in plan(text, *estimate["suggestion"])["pools"]:
        memory = pool["memory"]
        assert memory["warning"] is None and memory["needed_gib"] <= memory["gpu_gib"]
        for phase in memory["phases_gib"].keys() - {"generate"} if memory["phases_gib"].get("train") else ():
            assert memory["phases_gib"][phase] / 0.95 + memory["overhead_gib"] <= 0.9 * memory["gpu_gib"] + 0.02


def test_8b_trains_in_full_on_one_80_gb_gpu_with_the_optimizer_on_the_host(plan):
    changes = "train.optimizer_cpu_offload=true train.recompute_granularity=full"
    assert f"`{changes}` would do" in plan(SFT + "gpus: 1")["pools"][0]["memory"]["warning"]
    (pool,) = plan(SFT + "gpus: 1", *changes.split())["pools"]
    memory, model = pool["memory"], 8.19e9 / GIB
    assert memory["warning"] is None and memory["needed_gib"] <= 0.9 * memory["gpu_gib"]
    assert pool["gib_per_gpu"] == pytest.approx({"policy": 2 * model, "policy gradients": 4 * model}, rel=0.01)
    assert memory["host_parts_gib"]["optimizer"] == pytest.approx(12 * model, rel=0.01)
    assert memory["host_parts_gib"]["saving"] == pytest.approx((12 + 2 * 2) * model, rel=0.01)
    waiting = plan(SFT + "gpus: 1", *changes.split(), "async_save=false")["pools"][0]["memory"]
    assert waiting["host_parts_gib"]["saving"] == 4


def test_a_layout_inside_the_margin_is_warned_about(plan):
    text = SFT + "gpus: 8\ntensor_model_parallel_size: 2\nsequence_parallel: true"
    needed = plan(text)["pools"][0]["memory"]["needed_gib"] * GIB / 1e9

    def memory(gigabytes):
        return plan(text, f"slurm.gpu_memory_gb={math.ceil(gigabytes)}")["pools"][0]["memory"]

    assert "less than the margin of 10%" in memory(needed)["warning"] and memory(needed)["suggestion"]
    assert memory(needed / 0.9)["warning"] is None
    assert "margin of 10%" in describe(plan(text))


def test_the_allowance_grows_with_the_communicators(plan):
    alone, split = (
        plan(SFT + text)["pools"][0]["memory"] for text in ("gpus: 1", "gpus: 8\ntensor_model_parallel_size: 2")
    )
    assert (alone["communicators"], alone["overhead_gib"]) == ([], 2)
    assert (sorted(split["communicators"]), split["overhead_gib"]) == (["dp_cp", "mp", "tp", "world"], 2 + 4 * 0.625)
    assert split["needed_gib"] == pytest.approx(split["peak_gib"] / 0.95 + 4.5, abs=0.02)


APART = GRPO + "train: {gpus: 8, tensor_model_parallel_size: 8}\nrollout: {gpus: 1}\n"


@pytest.mark.parametrize(
    ("overrides", "sequences", "fix"),
    [
        # A token takes 144 KiB. Half of what the weights and CUDA leave is 206,000 tokens; 8 samples share a prompt.
        ("max_completion_length=4096", 6 * 8 + 1, None),
        ("max_completion_length=16384", 8 + 4, "above the default of half the free memory"),
        ("max_completion_length=512 max_cache_tokens=10000", 2 * 8, "Raise `max_cache_tokens`"),
        ("max_completion_length=16384 global_batch_size=8", 8, None),  # all that it gets
        # vLLM's cache is 46.5 GiB, or 339,000 tokens.
        ("max_completion_length=4096 use_vllm=true", 339_000 // (512 + 4096), None),
        ("max_completion_length=16384 use_vllm=true", 339_000 // (512 + 16_384), "`vllm_tensor_parallel_size`"),
    ],
)
def test_the_cache_is_shown_in_sequences(plan, overrides, sequences, fix):
    made = plan(APART, "max_length=512", "replica_failover=false", *overrides.split())
    cache = made["pools"][1]["memory"]["kv_cache"]["sampler"]
    assert cache["sequences"] == sequences and f"{sequences} longest sequences" in describe(made)
    if fix:
        assert fix in cache["warning"] and f"Warning: {cache['warning']}" in describe(made)
    else:
        assert cache["warning"] is None


@pytest.mark.parametrize(
    ("use_vllm", "fix"), [("true", "`vllm_tensor_parallel_size`"), ("false", "`max_cache_tokens`")]
)
def test_the_advice_for_a_judges_cache_is_for_its_own_sampler(plan, use_vllm, fix):
    judge = f"judge: {{model: Qwen/Qwen3-8B, gpus: 1, max_completion_length: 16384, use_vllm: {use_vllm}}}\n"
    made = plan(APART + judge, "max_length=512", "max_completion_length=16384")
    assert fix in made["pools"][-1]["memory"]["kv_cache"]["judge sampler"]["warning"]


def test_pinned_buffers_count_as_powers_of_two(plan):
    model = Footprint(read_architecture(Path("Qwen/Qwen3-8B")), 2, True, Layout())
    # In MiB, a layer's 48, 32, 192 and 96 become 64, 32, 256 and 128, and each table's 1187 becomes 2048.
    assert sleeping_vllm(model) == (36 * 480 + 2 * 2048) * 2**20
    assert [in_buckets(size, 300) for size in (0, 256, 512 + 3, 512 + 129)] == [0, 256, 512 + 4, 512 + 256]

    def pinning(text, *overrides):
        return plan(text, *overrides)["pools"][0]["memory"]["host_parts_gib"].get("pinning", 0)

    colocated = GRPO + "gpus: 8\nuse_vllm: true\n"
    assert pinning(colocated) - pinning(colocated, "sleep_level=2") == pytest.approx(8 * (20.875 - 15.256), abs=0.02)
    assert pinning(colocated, "device=cpu") == pinning(APART) == 0
    assert pinning(APART, "transport=gloo", "replica_failover=false", "weight_bucket_mb=300") == 8 * 2 * 0.5


def test_what_cannot_be_suggested_is_said(plan):
    def warning(*overrides):
        return plan(SFT + "gpus: 8\ntensor_model_parallel_size: 2", *overrides)["pools"][0]["memory"]["warning"]

    assert "set `slurm.gpu_memory_gb: 80`" in warning("slurm.gpu_type=a100")
    assert warning("slurm.gpu_type=a100", "slurm.gpu_memory_gb=80") is None
    assert "No layout" in warning("slurm.gpu_type=mine", "slurm.gpu_memory_gb=2")
    assert warning("slurm.gpu_type=mine") is None and warning("slurm.gpu_type=t4", "device=cpu") is None


@pytest.mark.parametrize(
    ("name", "sizes"),
    [
        ("H100", [80]), ("nvidia_h100_nvl", [94]), ("nvidia_a100-sxm4-40gb", [40]), ("a100_80g", [80]),
        ("a100", [40, 80]), ("a100_3g.20gb", [20]), ("nvidia_h100_80gb_hbm3", [80]), ("rtx4090", [24]),
        ("a10g", [24]), ("rtx_a6000", [48]), ("gh200", [96, 144]), ("v100-32gb", [32]), ("gpu", []), (None, []),
        ("h20", [96]), ("h20-3e", [141]), ("b300", [288]), ("gb300", [288]), ("gb200", [186]),
        ("nvidia_gh200_480gb", [96, 144]), ("gh200_144g_hbm3e", [144]),
    ],
)  # fmt: skip
def test_a_gpus_memory_follows_from_its_name(name, sizes):
    assert [size / 1e9 for size in sizes_of(SlurmSettings(gpu_type=name))] == sizes


def test_a_name_of_two_sizes_is_planned_with_the_smaller_throughout(plan):
    text = SFT.replace("h100", "a100") + "gpus: 2"
    first = plan(text)["pools"][0]["memory"]
    assert first["gpu_gib"] == 37.25 and "a100 has 37.3 GiB" in first["warning"]
    assert plan(text, *first["suggestion"])["pools"][0]["memory"]["warning"] is None


@pytest.mark.parametrize(
    ("name", "teraflops"),
    [
        ("H20", 148), ("H20-3e", 148), ("H200", 989), ("H200 NVL", 835), ("B300 SXM6 AC", 2250), ("GB300", 2500),
        ("GB200", 2500), ("GH200 480GB", 989), ("A100 80GB PCIe", 312), ("H800 PCIe", 756), ("L4", 121),
    ],
)  # fmt: skip
def test_the_drivers_name_gives_the_peak(name, teraflops):
    assert peak_flops(f"NVIDIA {name}") == teraflops * 1e12


def test_host_memory_covers_paging_saving_and_the_processes(plan):
    def host(*overrides):
        return plan(GRPO + "gpus: 8\ntensor_model_parallel_size: 4", *overrides)["pools"][0]["memory"]["host_parts_gib"]

    model = 8.19e9 / GIB  # per byte of a parameter
    # Two copies each of the policy and the reference, the optimizer, and a sampler on each GPU.
    assert host()["paging"] == pytest.approx((2 * 2 + 2 * 2 + 12 + 8 * 2) * model, rel=0.01)
    assert host("sleep_level=2")["paging"] == pytest.approx((2 * 2 + 2 * 2 + 12) * model, rel=0.01)
    assert host()["saving"] == pytest.approx((12 + 2 * 2) * model, rel=0.01)
    assert host("no_save_optim=true", "async_save=false")["saving"] == pytest.approx(2 * 2 * model, rel=0.01)
    assert host("no_save_optim=true", "async_save=false", "gpus=4")["saving"] == 4 * 2 * 2  # a file each, twice
    assert host()["rewards"] == 2 * host("reward_workers=1")["rewards"] and host()["controller"]
    assert host("tools=math:sqrt", "tool_workers=6")["tools"] == 3

    apart = plan(GRPO + "train: {gpus: 16, tensor_model_parallel_size: 4}\nrollout: {gpus: 2}")
    train, rollout = (pool["memory"] for pool in apart["pools"])
    assert "paging" not in train["host_parts_gib"] and rollout["host_parts_gib"].keys() == {
        "workers",
        "weights for replicas",
    }
    assert rollout["host_parts_gib"]["weights for replicas"] == pytest.approx(2 * model, rel=0.01)
    config, _ = load_checked(Path("run.yaml"), ())
    assert host_bytes(config, config.pools[0], 2) / GIB == pytest.approx(train["host_gib"], abs=0.01)


@pytest.mark.parametrize("folder", sorted((SAMPLE_DATA / "configs").glob("*")), ids=lambda x: x.name)
def test_published_configs_get_a_layout_that_fits(plan, folder):
    first = plan(GRPO + "gpus: 1", f"model={folder}")["pools"][0]["memory"]
    assert first["phases_gib"]["update"] == pytest.approx(18 * read_architecture(folder).parameters / GIB, rel=0.01)
    assert plan(GRPO + "gpus: 1", f"model={folder}", *first["suggestion"])["pools"][0]["memory"]["warning"] is None


def test_a_cached_model_is_planned_without_slow_imports(plan, tmp_path):
    repository, work = tmp_path / "cache" / "models--Qwen--Qwen3-8B", tmp_path / "work"
    shutil.copytree("Qwen/Qwen3-8B", repository / "snapshots" / ("a" * 40))
    for path, text in {repository / "refs" / "main": "a" * 40, work / "run.yaml": SFT}.items():
        path.parent.mkdir()
        path.write_text(text)
    variables = os.environ | {"HF_HUB_CACHE": str(repository.parent), "HF_HUB_OFFLINE": "1"}
    done = hetsuite("plan", "run.yaml", "--json", cwd=work, env=variables, before=[sys.executable, "-X", "importtime"])
    assert json.loads(done.stdout)["pools"] == plan(SFT)["pools"]
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "pydantic" in imported and not imported & {"torch", "transformers", "huggingface_hub.file_download"}
