"""The checks of each part, and running one."""

import contextlib
import io
import traceback
from functools import partial

from suite.device.device import visible_gpus
from tests.support import tiny
from tests.support.gpu_check import measurements, speed
from tests.support.gpu_check.correctness import distillation, in_bfloat16, in_float32, with_vllm
from tests.support.gpu_check.large_models import QWEN3_06B, QWEN3_30B_A3B
from tests.support.gpu_check.machine import LeftOut, Machine
from tests.support.harness import layout

OVERLAP = dict(overlap_grad_reduce=True, overlap_param_gather=True)
LAYOUTS = {
    "dp2": layout(dp=2, **OVERLAP),
    "tp2": layout(tp=2, sequence_parallel=True),
    "pp2": layout(pp=2),
    "interleaved pp2": layout(pp=2, vpp=2),
    "cp2": layout(cp=2),
    "ep2": layout(dp=2, ep=2, family="qwen3_moe"),
    "tp2 pp2": layout(tp=2, pp=2, recompute_granularity="full"),
    "tp2 pp2 dp2": layout(tp=2, pp=2, dp=2, **OVERLAP),
}
CHECKS = {
    "parity": {
        "sft": in_float32,
        "grpo, colocated and paged": partial(in_float32, recipe="grpo", **measurements.PAGED),
    },
    "bfloat16": {family: partial(in_bfloat16, family=family) for family in tiny.FAMILIES},
    "throughput": {
        "SFT": partial(speed.sft, shape=QWEN3_06B),
        "GRPO": speed.grpo,
        "MoE": partial(speed.sft, shape=QWEN3_30B_A3B),
    },
    "memory": {"per phase of paged GRPO": measurements.memory},
    "telemetry": {"NVML": measurements.nvml, "a run": measurements.recorded},
    "vllm": {"three steps of GRPO": with_vllm},
    "apart": {
        "transport auto": partial(in_float32, recipe="grpo", rollout={"gpus": 1}, transport="auto"),
        "teacher, transport auto": partial(distillation, transport="auto"),
        "transport gloo": partial(in_float32, recipe="grpo", rollout={"gpus": 1}, transport="gloo"),
        "teacher, transport gloo": partial(distillation, transport="gloo"),
    },
    "layouts": {name: partial(in_float32, recipe="grpo", **settings) for name, settings in LAYOUTS.items()},
    "layouts-bfloat16": {name: partial(in_bfloat16, **settings) for name, settings in LAYOUTS.items()},
}


def survey(simulated):
    return Machine(visible_gpus(), simulated).describe(), {part: list(checks) for part, checks in CHECKS.items()}


def run(simulated, part, name, folder):
    try:
        with contextlib.redirect_stdout(io.StringIO()):
            return {"verdict": "ok", "figures": CHECKS[part][name](Machine(visible_gpus(), simulated), folder)}
    except LeftOut as reason:
        return {"verdict": "left out", "reason": str(reason)}
    except Exception:
        return {"verdict": "failed", "reason": traceback.format_exc()}
