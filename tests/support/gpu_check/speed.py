"""Whole steps on one device, timed beside plain transformers. The figures are medians."""

import gc
import json
import random
import statistics
import string

import torch

from suite.device.toolchain import compiler_problem
from tests.support.gpu_check.baseline import Baseline
from tests.support.gpu_check.large_models import QWEN3_06B, REAL, save_large_model

STEPS = 6
WARM_UP_STEPS = 2  # they compile


def sft(machine, folder, shape):
    length, count = (8192 if machine.gpus else 128), 4
    # The template adds 10 tokens. The rows differ, since the engine computes a start that they share only once.
    chats = [
        [{"role": "user", "content": "?"}, {"role": "assistant", "content": answer}]
        for answer in _texts(count, length - 11)
    ]
    settings = dict(max_length=length, global_batch_size=count, max_tokens_per_microbatch=length)
    trace, figures, losses = _side_by_side(machine, folder, shape, chats, settings)
    first = trace.column("loss")[0]
    assert abs(first - losses[0]) < 0.01 * first, f"the first losses differ: {first}, and transformers' {losses[0]}"
    return {"tokens in a row": length, "rows in a step": count} | figures


def grpo(machine, folder):
    prompts, generations, length = (16, 8, 256) if machine.gpus else (2, 4, 16)
    chats = [[{"role": "user", "content": text}] for text in _texts(prompts, length // 2)]
    settings = dict(
        recipe="grpo", beta=0, global_batch_size=prompts * generations, num_generations=generations,
        max_completion_length=length, max_tokens_per_microbatch=8192, log_completions=False,
    )  # fmt: skip
    trace, figures, _ = _side_by_side(machine, folder, QWEN3_06B, chats, settings)
    lengths = [len(branch.tokens) for groups, _ in trace.steps for group in groups for branch in group.branches]
    sizes = {"completions in a step": prompts * generations, "limit": length, "mean length": statistics.fmean(lengths)}
    return sizes | figures | {"generate seconds": _median(trace.column("time/generate"))}


def _side_by_side(machine, folder, shape, chats, settings):
    model = save_large_model(machine, folder / "model", shape)
    rows = folder / "rows.jsonl"
    rows.write_text("".join(json.dumps({"messages": chat}) + "\n" for chat in chats))
    trace = machine.train(folder, model, dataset=rows, train_iters=STEPS, **REAL | settings)
    seconds, losses = Baseline(model, on_gpu=machine.gpus > 0).time_steps(trace)
    gc.collect()
    torch.cuda.empty_cache()  # for the next check's workers

    figures = {"step seconds": _median(trace.column("step_time")), "transformers' step seconds": _median(seconds)}
    figures["times as fast"] = figures["transformers' step seconds"] / figures["step seconds"]
    figures["tokens per second"] = _median(trace.column("tokens_per_second"))
    if trace.column("mfu"):
        figures["MFU in train"] = _median(trace.column("mfu"))
        whole = [row["mfu"] * row["time/train"] / row["step_time"] for row in trace.rows if "mfu" in row]
        figures["MFU of the step"] = _median(whole)
    if machine.gpus:
        figures["peak GiB in train"] = max(trace.column("train_memory_gib"))
        log = (folder / "run" / "logs" / "train-0.log").read_text()
        figures["all compiled"] = not compiler_problem() and "could not be compiled" not in log
    return trace, figures, losses


def _texts(count, length):
    rng = random.Random(0)
    return ["".join(rng.choices(string.ascii_lowercase, k=length)) for _ in range(count)]


def _median(values):
    return statistics.median(values[WARM_UP_STEPS:])
