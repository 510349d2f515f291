"""The checks of tools/gpu_check. Each returns what it measured, or raises."""

import argparse
import contextlib
import functools
import gzip
import io
import json
import os
import random
import statistics
import string
import tempfile
import time
import traceback
from pathlib import Path

import torch

from suite.device import device
from suite.models.families import read_architecture
from suite.rpc.usage import Sample
from suite.telemetry.usage_record import read_ledger
from suite.weights.files import write_weights
from tests.support import parity, tiny
from tests.support.harness import layout, read_lines, train

GPUS = device.visible_gpus()
RANKS = GPUS or 2
PAGED = dict(offload_model=True, offload_optimizer=True, sleep_level=1)
QWEN3_06B = dict(
    model_type="qwen3", vocab_size=151936, hidden_size=1024, intermediate_size=3072, num_hidden_layers=28,
    num_attention_heads=16, num_key_value_heads=8, head_dim=128, max_position_embeddings=40960,
    rope_theta=1e6, tie_word_embeddings=True, eos_token_id=2,
)  # fmt: skip
SMALL = dict(vocab_size=512, hidden_size=64, intermediate_size=128, num_hidden_layers=2, head_dim=8)


def model(folder, family):
    return tiny.save_model(folder / "model", family, head_dim=32)


def exact(folder, family="qwen3", **settings):
    trace = train(folder, model(folder, family), **settings)
    errors, _ = parity.compare(trace)
    errors["logprob_gap"] = max(trace.column("logprob_gap"), default=0)
    assert all(errors[name] < limit for name, limit in (parity.FLOAT32 | {"logprob_gap": 1e-4}).items()), errors
    return ", ".join(f"{name} {errors[name]:.0e}" for name in ("loss", "gradient", "weight", "logprob_gap"))


def distil(folder, transport):
    """A teacher in its own pool against one beside the trainer."""
    common = dict(recipe="gkd", lmbda=0, teacher_model=model(folder / "teacher", "llama"), tensors=False)
    together = train(folder / "together", model(folder, "qwen3"), **common).column("loss")
    apart = train(folder / "apart", folder / "model", teacher={"gpus": 1}, transport=transport, **common).column("loss")
    error = max(abs(one - other) for one, other in zip(together, apart, strict=True))
    assert error < parity.FLOAT32["loss"], (together, apart)
    return f"loss {error:.0e}"


def near(folder, family):
    """GRPO, so that the sampler, the shared prefix and routing replay run on the 16-bit kernels too."""
    trace = train(folder, model(folder, family), recipe="grpo", torch_dtype="bfloat16", train_iters=1)
    errors, _ = parity.compare(trace)
    errors["logprob_gap"] = trace.column("logprob_gap")[0]
    limits = parity.BFLOAT16 | {"logprob_gap": 0.05}
    assert all(errors[name] < limit for name, limit in limits.items()), errors
    return ", ".join(f"{name} {errors[name]:.1e}" for name in limits)


def large_model(folder):
    """The shape of Qwen3-0.6B, with random weights."""
    folder = folder / "model"
    folder.mkdir(parents=True)
    (folder / "config.json").write_text(json.dumps(QWEN3_06B | ({} if GPUS else SMALL)))
    shapes = read_architecture(folder).shapes()
    weights = (
        (name, 0, torch.randn(shape) * 0.02 if shape[1:] else torch.ones(*shape, 1)) for name, shape in shapes.items()
    )
    write_weights(folder, shapes, torch.bfloat16, weights)
    tiny.tokenizer().save_pretrained(folder)
    return folder


REAL = dict(
    tensors=False,
    torch_dtype=None,
    no_save_optim=True,
    lr=1e-6,
    weight_bucket_mb=None,
    offload_bucket_mb=None,
    stall_timeout=600,
)


def memory(folder):
    settings = dict(recipe="grpo", max_completion_length=32, max_tokens_per_microbatch=None, train_iters=3)
    trace = train(folder, large_model(folder), **REAL | PAGED | settings)
    events, lines = {event["moment"]: event for event in trace.events()}, []
    for moment in ("generate", "after reference", "backward", "update", "after publish"):
        held = {name: size for name, size in events[moment]["parts"].items() if size}
        live = events[moment]["live"] or sum(held.values())
        assert live - sum(held.values()) < 2**28, f"{moment}: {live} bytes are allocated, but the parts hold {held}"
        lines.append(f"{moment}: {live / 2**30:.3f} GiB ({', '.join(held)})")
    assert not events["generate"]["parts"]["weights"] and not events["backward"]["parts"]["sampler weights"]
    lines += [f"peak {name}: {value:.2f}" for name, value in trace.rows[-1].items() if name.endswith("_gib")]
    return "".join(f"\n    {line}" for line in lines)


def throughput(folder):
    source, length, count, rng = large_model(folder), 8192 if GPUS else 128, 4, random.Random(0)
    # The template adds 10 tokens. The rows differ, since the engine computes a start that they share only once.
    answers = ("".join(rng.choices(string.ascii_lowercase, k=length - 11)) for _ in range(count))
    chats = ([{"role": "user", "content": "?"}, {"role": "assistant", "content": answer}] for answer in answers)
    (folder / "rows.jsonl").write_text("".join(json.dumps({"messages": chat}) + "\n" for chat in chats))
    settings = dict(
        dataset=folder / "rows.jsonl", max_length=length, global_batch_size=count, max_tokens_per_microbatch=length
    )
    rows = train(folder, source, train_iters=6, **REAL | settings).rows[2:]  # the first two compile
    text = f"{statistics.median(row['tokens_per_second'] for row in rows):,.0f} tokens/s at {length} tokens, "
    if "mfu" in rows[0]:
        whole = statistics.median(row["mfu"] * row["time/train"] / row["step_time"] for row in rows)
        text += f"MFU {statistics.median(row['mfu'] for row in rows):.1%} in train and {whole:.1%} of the whole step"
    else:
        text += "peak unknown"
    eager = "could not be compiled" in (folder / "run" / "logs" / "train-0.log").read_text()
    return text + "; some kernels could not be compiled" * eager


def nvml(folder):
    """The last visible GPU is loaded, and NVML must show that on the card that is found by its UUID."""
    from suite.telemetry.nvml import Gpu  # the other checks run without nvidia-ml-py

    card = device.Device(torch.device("cuda", GPUS - 1), gpu=True)
    name, uuid = card.identity()
    matrix = torch.ones(4096, 4096, dtype=torch.bfloat16, device=card.handle)
    gpu = Gpu(uuid)
    before, ballast = gpu.read(), torch.empty(2**31, dtype=torch.uint8, device=card.handle)
    deadline = time.monotonic() + 3
    while time.monotonic() < deadline:
        for _ in range(100):
            product = matrix @ matrix
        product[0, 0].item()
    started, values = time.perf_counter(), gpu.read()
    took = time.perf_counter() - started
    del matrix, product, ballast
    torch.cuda.empty_cache()
    assert 1.9 < values["memory_gib"] - before["memory_gib"] < 3.5, (before, values)
    assert values.get("utilisation", 1) > 0.5 and values.get("energy_joules", 1) > 0, values
    fields = Sample.__struct_fields__
    absent = [each for each in fields[2 : fields.index("process_memory_gib")] if each not in values]
    shown = ", ".join(
        f"{key} {value:.4g}" if isinstance(value, float) else f"{key} {value}" for key, value in values.items()
    )
    return f"{name}, read in {took * 1000:.0f} ms: {shown}; unsupported: {', '.join(absent) or 'none'}"


def recorded(folder):
    """A run's samples, bill and profile, as its workers took them."""
    settings = dict(recipe="grpo", torch_dtype=None, telemetry_seconds=0.1, profile_steps=[2], train_iters=3)
    row, run = train(folder, model(folder, "qwen3"), tensors=False, report=True, **settings).rows[-1], folder / "run"
    samples, bill = read_lines(run / "telemetry.jsonl"), read_ledger(run).pools["train+rollout"]
    events = json.loads(gzip.decompress((run / "profiles" / "step-2-train-0.json.gz").read_bytes()))["traceEvents"]
    assert (
        not [sample for sample in samples if "problem" in sample]
        and "slowest phase" in (run / "report.html").read_text()
    )
    assert "a measurement failed" not in (log := (run / "logs" / "train-0.log").read_text()), log
    assert any(event.get("cat") == ("kernel" if GPUS else "cpu_op") for event in events), "the profile has no kernels"
    if GPUS:
        assert (
            any("memory_gib" in sample for sample in samples) and row["train_memory_gib"] and row["generate_memory_gib"]
        )
    joules = sum(bill.joules.values())
    return f"{len(samples)} samples, {joules:.0f} J on {bill.device or 'CPU'}, {len(events)} profiled events"


def cases():
    case = functools.partial
    yield "parity", "sft", exact
    yield "parity", "grpo, colocated and paged", case(exact, recipe="grpo", **PAGED)
    for transport in ("auto", "gloo") if RANKS > 1 else ():
        yield ("apart", f"transport {transport}", case(exact, recipe="grpo", rollout={"gpus": 1}, transport=transport))
        yield "apart", f"teacher, transport {transport}", case(distil, transport=transport)
    for family in tiny.FAMILIES:
        yield "bfloat16", family, case(near, family=family)
    overlap = dict(overlap_grad_reduce=True, overlap_param_gather=True)
    for name, settings in {
        "dp2": layout(dp=2, **overlap),
        "tp2": layout(tp=2, sequence_parallel=True),
        "pp2": layout(pp=2),
        "interleaved pp2": layout(pp=2, vpp=2),
        "cp2": layout(cp=2),
        "ep2": layout(dp=2, ep=2, family="qwen3_moe"),
        "tp2 pp2": layout(tp=2, pp=2, recompute_granularity="full"),
        "tp2 pp2 dp2": layout(tp=2, pp=2, dp=2, **overlap),
    }.items():
        if settings["train"]["gpus"] <= RANKS:
            yield "layouts", name, case(exact, recipe="grpo", **settings)
    yield "memory", "per phase of paged GRPO", memory
    yield "throughput", "SFT", throughput
    if GPUS:
        yield "telemetry", "NVML", nvml
    yield "telemetry", "a run", recorded


def main():
    parser = argparse.ArgumentParser(prog="tools/gpu_check")
    parser.add_argument(
        "--only", nargs="+", choices=["parity", "apart", "bfloat16", "layouts", "memory", "throughput", "telemetry"]
    )
    only, failures = parser.parse_args().only, 0
    print(
        f"torch {torch.__version__}; " + (f"{GPUS} x {torch.cuda.get_device_name()}" if GPUS else "no GPU: CPU ranks")
    )
    with tempfile.TemporaryDirectory() as scratch:
        os.environ["HETSUITE_CACHE"] = scratch
        for index, (group, name, check) in enumerate(cases()):
            if only and group not in only:
                continue
            started = time.monotonic()
            try:
                with contextlib.redirect_stdout(io.StringIO()):
                    verdict, text = "ok", check(Path(scratch) / str(index))
            except Exception:
                verdict, text, failures = "FAILED", "\n" + traceback.format_exc(), failures + 1
            print(f"{verdict} {group}, {name} ({time.monotonic() - started:.0f} s): {text}", flush=True)
    raise SystemExit(f"{failures} checks failed" if failures else 0)


if __name__ == "__main__":
    main()
