import sysconfig

import torch

from suite.common import notices
from suite.device.device import Device, simulation
from suite.device.toolchain import compiler_problem


def test_a_missing_compiler_or_header_is_named(monkeypatch, tmp_path):
    assert compiler_problem() is None
    monkeypatch.setattr(sysconfig, "get_path", lambda *_: str(tmp_path))
    assert f"cannot include Python.h from {tmp_path}" in compiler_problem()
    monkeypatch.setenv("CC", "no-such-cc")
    assert "No C compiler was found (looked for no-such-cc)" in compiler_problem()


def test_without_a_compiler_a_gpu_worker_tells_the_user_and_compiles_nothing(monkeypatch):
    told, stances = [], []
    monkeypatch.setattr(notices, "_listeners", [told.append])
    monkeypatch.setattr(torch.compiler, "set_stance", stances.append)
    monkeypatch.setattr(torch.cuda, "set_device", lambda index: None)
    monkeypatch.setattr(simulation, "gpu_branches", False)
    Device.select(0)
    assert not told and not stances
    monkeypatch.setenv("CC", "no-such-cc")
    Device.select(0)
    assert stances == ["force_eager"] and "the run will be slower. No C compiler" in told[0]
