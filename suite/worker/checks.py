"""A worker's half of `hetsuite doctor`. A check's `device` is None if the worker could not be given one."""

import sys
from importlib.util import find_spec

from suite.common.errors import RunError
from suite.config.config import Config
from suite.device import driver
from suite.device.device import Device, visible_gpus
from suite.device.toolchain import compiler_problem
from suite.rollout.vllm_engine import platform_problem
from suite.rpc.messages import Checked
from suite.worker.vllm_check import check_vllm

_NO_GPU = Checked("skipped", "these workers use no GPU")


def run(name: str, config: Config, device: Device | None) -> Checked:
    match name:
        case "driver":
            return _NO_GPU if device and not device.gpu else _driver()
        case "compiler":
            return _NO_GPU if device and not device.gpu_branches else _compiler()
        case "kernels" if device:
            return _kernels(device) if device.gpu_branches else _NO_GPU
        case "vLLM installed":
            return _vllm_installed(device)
        case "vLLM" if device:
            return check_vllm(config, device)
    raise ValueError(f"this worker cannot check {name}")


def _driver() -> Checked:
    if visible_gpus():
        return Checked("ok", driver.describe_driver())
    problem = driver.why_no_gpus() or "No GPU is visible. Check the allocation, `nvidia-smi` and CUDA_VISIBLE_DEVICES"
    return Checked("failed", f"{problem}.")


def _compiler() -> Checked:
    if problem := compiler_problem():
        return Checked("failed", problem)
    return Checked("ok", f"a C compiler finds Python.h for {sys.executable}")


def _kernels(device: Device) -> Checked:
    from suite.device.flash_versions import in_use
    from suite.engine.kernel_check import check_all_kernels

    try:
        errors = check_all_kernels(device)
    except RunError as error:
        return Checked("failed", str(error))
    text = f"{len(errors)} fast kernels are within {max(errors.values()):.1%} of their plain versions"
    text += f"; attention is {in_use()}"
    if not any(name.startswith("compiled") for name in errors):
        text += "; the compiled ones could not be built, and were not checked"
    return Checked("ok", text)


def _vllm_installed(device: Device | None) -> Checked:
    """Skipped if there is no vLLM to try on this device."""
    if not find_spec("vllm"):
        return Checked("skipped", f"{sys.executable} has no vLLM")
    try:
        problem = platform_problem(device)
    except ImportError:
        problem = None  # starting it will say what is broken
    return Checked("skipped", problem) if problem else Checked("ok", "")
