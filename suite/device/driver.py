"""The NVIDIA driver, and why torch may be unable to use its GPUs."""

import os
import sys

import pynvml as nvml
import torch

_OLDEST_DRIVERS = {12: 525, 13: 580}  # by CUDA's major version; all its minor versions run on that driver
_NO_GPUS = ("", "-1", "NoDevFiles")  # in CUDA_VISIBLE_DEVICES; the last is Slurm's


def describe_driver() -> str:
    try:
        nvml.nvmlInit()
        driver = f"driver {nvml.nvmlSystemGetDriverVersion()}"
    except nvml.NVMLError:  # a container may get CUDA's library without NVML's
        driver = "the driver"
    return f"{driver} runs torch {torch.__version__} with CUDA {torch.version.cuda}"


def why_no_gpus() -> str | None:
    """For a torch that sees no GPU: the cause and the fix. None if the machine has none, or the user hid them."""
    if os.environ.get("CUDA_VISIBLE_DEVICES") in _NO_GPUS:
        return None
    try:
        nvml.nvmlInit()
        count = nvml.nvmlDeviceGetCount()
        driver = nvml.nvmlSystemGetDriverVersion()
        driver_cuda = nvml.nvmlSystemGetCudaDriverVersion() // 1000
    except nvml.NVMLError_LibRmVersionMismatch:
        return "The NVIDIA driver and its libraries differ in version, as after an update. Have the machine restarted"
    except nvml.NVMLError:
        return None
    if not count:
        return None

    found = f"The machine has {count} GPUs with driver {driver}"
    release = torch.__version__.partition("+")[0]
    pip = f"{sys.executable} -m pip install torch=={release}+cu126 --index-url https://download.pytorch.org/whl/cu126"
    if torch.version.cuda is None:
        return f"{found}, but this torch has no CUDA. Install a CUDA build, such as with `{pip}`"
    torch_cuda = int(torch.version.cuda.partition(".")[0])
    if torch_cuda <= driver_cuda:
        return f"{found}, but CUDA does not start. Check CUDA_VISIBLE_DEVICES, and `nvidia-smi` for faults"
    oldest = _OLDEST_DRIVERS.get(torch_cuda)
    wanted = f"driver {oldest} or later" if oldest else "a newer driver"
    problem = f"{found}, for CUDA {driver_cuda}, but this torch is built for CUDA {torch.version.cuda}"
    if driver_cuda < 12:
        return f"{problem}. Install {wanted}"
    return f"{problem}. Install {wanted}, or a CUDA 12 build with `{pip}`"
