"""Plants in a worker what the variable PLANTED lists: a driver, a wrong kernel, NCCL's memory, a deaf vLLM."""

import ctypes
import json
import os
import subprocess

import pynvml
import torch

_NVML = """
#include <string.h>
int nvmlInitWithFlags(unsigned flags) { return INIT_ERROR; }
int nvmlDeviceGetCount_v2(unsigned *count) { *count = GPUS; return 0; }
int nvmlSystemGetDriverVersion(char *version, unsigned size) { strcpy(version, DRIVER); return 0; }
int nvmlSystemGetCudaDriverVersion(int *version) { *version = CUDA; return 0; }
"""


def build_nvml(folder, driver="570.86.15", cuda=12080, gpus=4, init_error=0):
    """A stand-in for the driver's library, with the calls that ask for its version."""
    library = folder / "libnvidia-ml.so.1"
    macros = [f'-DDRIVER="{driver}"', f"-DCUDA={cuda}", f"-DGPUS={gpus}", f"-DINIT_ERROR={init_error}"]
    subprocess.run(["cc", "-shared", "-fPIC", *macros, "-o", library, "-xc", "-"], input=_NVML, text=True, check=True)
    return str(library)


def install(folder):
    planted = json.loads(os.environ.get("PLANTED", "{}"))
    if "nvml" in planted:
        pynvml.nvmlLib = ctypes.CDLL(planted["nvml"])
        torch.version.cuda = "13.0"
    if "wrong_kernel" in planted:
        from suite.device import kernels

        right = kernels.varlen_attn
        kernels.varlen_attn = lambda *arguments, **options: 1.2 * right(*arguments, **options)
    if "outside_gib" in planted:
        _plant_memory(planted["outside_gib"])
    if "vllm_keeps_first_weights" in planted:
        _ignore_updates()
    if "vllm_schedules_ahead" in planted:
        _schedule_ahead(folder)


def _plant_memory(readings):
    from suite.device import rendezvous
    from suite.worker import bandwidth

    before, after = (int(gib * 2**30) for gib in readings)
    rendezvous.memory_outside_torch = lambda _: before
    bandwidth.memory_outside_torch = lambda _: after


def _ignore_updates():
    from suite.rollout.vllm_sampler import VllmSampler

    first_load = VllmSampler.load

    def load(*arguments):
        first_load(*arguments)
        VllmSampler.load = lambda *_: None

    VllmSampler.load = load


def _schedule_ahead(folder):
    """As vLLM does on a GPU; its CPU platform turns that off. The steps under way when it falls idle go to a file."""
    from vllm.platforms.cpu import CpuPlatform

    from suite.rollout.vllm_sampler import VllmSampler

    update_config, step = CpuPlatform.check_and_update_config, VllmSampler.step

    def keep_asynchronous(config):
        update_config(config)
        config.scheduler_config.async_scheduling = True

    def noted(sampler):
        sampler._stop_tokens = list(range(0, 256, 2))  # it cannot foresee a stop token, as it does the length limit
        step(sampler)
        if not sampler.busy:
            with (folder / "steps-under-way").open("a") as file:
                print(len(sampler._engine.engine_core.engine_core.batch_queue), file=file)

    CpuPlatform.check_and_update_config, VllmSampler.step = staticmethod(keep_asynchronous), noted
