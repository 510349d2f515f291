"""The real NVML bindings, against a stand-in for the driver's library."""

import ctypes

import pynvml
import pytest
import torch

from suite.device.driver import why_no_gpus
from suite.worker import checks
from tests.support.planted_machine import build_nvml


@pytest.fixture
def machine(tmp_path, monkeypatch):
    def plant(torch_cuda, **driver):
        monkeypatch.setattr(pynvml, "nvmlLib", ctypes.CDLL(build_nvml(tmp_path, **driver)))
        monkeypatch.setattr(pynvml, "_nvmlGetFunctionPointer_cache", {})
        monkeypatch.setattr(torch.version, "cuda", torch_cuda)
        monkeypatch.delenv("CUDA_VISIBLE_DEVICES")

    return plant


@pytest.mark.parametrize(
    ("torch_cuda", "driver", "ending"),
    [
        ("13.0", {}, "+cu126 --index-url https://download.pytorch.org/whl/cu126`"),
        ("13.0", dict(driver="470.1", cuda=11040), "built for CUDA 13.0. Install driver 580 or later"),
        ("12.9", {}, "CUDA does not start. Check CUDA_VISIBLE_DEVICES, and `nvidia-smi` for faults"),
        (None, {}, "whl/cu126`"),
        ("13.0", dict(init_error=pynvml.NVML_ERROR_LIB_RM_VERSION_MISMATCH), "Have the machine restarted"),
    ],
)
def test_gpus_that_torch_cannot_use_get_a_cause_and_a_fix(machine, torch_cuda, driver, ending):
    machine(torch_cuda, **driver)
    assert why_no_gpus().endswith(ending)


@pytest.mark.parametrize("driver", [dict(gpus=0), dict(init_error=pynvml.NVML_ERROR_DRIVER_NOT_LOADED)])
def test_a_machine_without_gpus_has_no_problem(machine, driver):
    machine("13.0", **driver)
    assert why_no_gpus() is None


def test_a_driver_that_works_passes_with_both_versions(machine, monkeypatch):
    machine("13.0", driver="580.65.06", cuda=13000)
    monkeypatch.setattr(checks, "visible_gpus", lambda: 4)
    checked = checks.run("driver", None, None)
    assert checked.verdict == "ok" and "driver 580.65.06" in checked.text and "CUDA 13.0" in checked.text
