"""What a run holds on its GPU, and what it records of itself."""

import gzip
import json
import time

import torch

from suite.device.device import Device
from suite.rpc.usage import Sample
from suite.telemetry.usage_record import read_usage
from tests.support import tiny
from tests.support.gpu_check.large_models import QWEN3_06B, REAL, save_large_model
from tests.support.gpu_check.machine import LeftOut
from tests.support.harness import read_lines

PAGED = dict(offload_model=True, offload_optimizer=True, sleep_level=1)


def memory(machine, folder):
    """Between passes, the pager's parts must account for what is allocated."""
    settings = dict(recipe="grpo", max_completion_length=32, max_tokens_per_microbatch=None, train_iters=3)
    trace = machine.train(folder, save_large_model(machine, folder / "model", QWEN3_06B), **REAL | PAGED | settings)
    events = {event["moment"]: event for event in trace.events()}
    figures = {}
    for moment in ("generate", "after reference", "backward", "update", "after publish"):
        held = {name: size for name, size in events[moment]["parts"].items() if size}
        live = events[moment]["live"] or sum(held.values())
        assert live - sum(held.values()) < 2**28, f"{moment}: {live} bytes are allocated, but the parts hold {held}"
        figures[f"GiB at {moment}"] = live / 2**30
    assert not events["generate"]["parts"]["weights"] and not events["backward"]["parts"]["sampler weights"]
    return figures | {name: value for name, value in trace.rows[-1].items() if name.endswith("_gib")}


def nvml(machine, folder):
    """The last visible GPU is loaded, and NVML must show that on the card that is found by its UUID."""
    if not machine.gpus:
        raise LeftOut("NVML needs a GPU")
    from suite.telemetry.nvml import Gpu  # the other checks run without nvidia-ml-py

    card = Device(torch.device("cuda", machine.gpus - 1), gpu=True)
    name, uuid = card.identity()
    matrix = torch.ones(4096, 4096, dtype=torch.bfloat16, device=card.handle)
    gpu = Gpu(uuid)
    before = gpu.read()
    ballast = torch.empty(2**31, dtype=torch.uint8, device=card.handle)
    deadline = time.monotonic() + 3
    while time.monotonic() < deadline:
        for _ in range(100):
            product = matrix @ matrix
        product[0, 0].item()
    started = time.perf_counter()
    values = gpu.read()
    took = time.perf_counter() - started
    del matrix, product, ballast
    torch.cuda.empty_cache()
    assert 1.9 < values["memory_gib"] - before["memory_gib"] < 3.5, (before, values)
    assert values.get("utilisation", 1) > 0.5 and values.get("energy_joules", 1) > 0, values
    fields = Sample.__struct_fields__
    of_nvml = set(fields[fields.index("utilisation") : fields.index("process_memory_gib")]) - {"outside_torch_gib"}
    return {"name": name, "seconds to read": took, **values, "unsupported": sorted(of_nvml - values.keys())}


def recorded(machine, folder):
    """A run's samples, usage and profile, as its workers took them."""
    settings = dict(recipe="grpo", torch_dtype=None, telemetry_seconds=0.1, profile_steps=[2], train_iters=3)
    model = tiny.save_model(folder / "model", "qwen3", head_dim=32)
    row = machine.train(folder, model, tensors=False, report=True, **settings).rows[-1]
    run = folder / "run"
    samples = read_lines(run / "telemetry.jsonl")
    usage = read_usage(run).pools["train+rollout"]
    events = json.loads(gzip.decompress((run / "profiles" / "step-2-train-0.json.gz").read_bytes()))["traceEvents"]
    log = (run / "logs" / "train-0.log").read_text()
    assert not [sample for sample in samples if "problem" in sample]
    assert "slowest phase" in (run / "report.html").read_text()
    assert "a measurement failed" not in log, log
    assert any(event.get("cat") == ("kernel" if machine.gpus else "cpu_op") for event in events), "no kernel's profile"
    figures = {"samples": len(samples), "joules": sum(usage.joules.values()), "profiled events": len(events)}
    if machine.gpus:
        assert any("memory_gib" in sample for sample in samples)
        assert row["train_memory_gib"] and row["generate_memory_gib"]
        figures["outside_torch_memory_gib"] = row["outside_torch_memory_gib"]
    return figures
