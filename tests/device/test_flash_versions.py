"""Choosing a newer FlashAttention, through torch's real switch. What it switches to are stand-ins on the CPU."""

import sys
import types

import pytest
import torch
from torch.nn import attention
from torch.nn.attention import _registry

from suite.common import notices
from suite.common.errors import RunError
from suite.device import flash_versions, kernels
from suite.device.device import Device
from suite.engine.kernel_check import check_kernels
from suite.models.families import read_architecture
from tests.support import gpu_branches

CPU = Device(torch.device("cpu"), gpu=False)


@pytest.fixture
def machine(monkeypatch, tmp_path, tiny_model):
    """`install` adds a version whose kernel passes its right result through `change`. `start` is a worker's check."""
    found = types.SimpleNamespace(told=[], calls=[])
    model, own = read_architecture(tiny_model("llama")), kernels.varlen_attn
    changes = {}

    def varlen_attn(*arguments, **options):
        name = attention.current_flash_attention_impl()
        found.calls.append(name)
        out = own(*arguments, **options)
        return changes[name](out) if name else out

    def install(name, change=None):
        """Without `change`, torch's own code for that version meets an empty package."""
        path = tmp_path / {"FA3": "flash_attn_interface.py", "FA4": "flash_attn/cute/__init__.py"}[name]
        path.parent.mkdir(parents=True, exist_ok=True)
        path.touch()
        monkeypatch.syspath_prepend(tmp_path)
        if change:
            changes[name] = change
            handle = types.SimpleNamespace(remove=lambda: None)
            monkeypatch.setitem(_registry._FLASH_ATTENTION_IMPLS, name, lambda: handle)

    found.install, found.start = install, lambda: check_kernels(CPU, torch.bfloat16, model)
    monkeypatch.setattr(kernels, "varlen_attn", varlen_attn)
    monkeypatch.setattr(notices, "_listeners", [found.told.append])
    monkeypatch.setattr(flash_versions, "_untried", ["FA3", "FA4"])
    monkeypatch.setattr(_registry, "_FLASH_ATTENTION_ACTIVE", None)
    with gpu_branches.simulated():
        yield found
    for name in ("flash_attn_interface", "flash_attn", "flash_attn.cute"):
        sys.modules.pop(name, None)


def right(out):
    return out


def wrong(out):
    return out * 1.1


def refuses(_):
    raise AssertionError("Unsupported compute capability")


def test_without_one_nothing_is_said(machine):
    machine.start()
    assert flash_versions.in_use() == "FlashAttention-2" and not machine.told


@pytest.mark.parametrize(("names", "chosen"), [(["FA4"], "FA4"), (["FA3", "FA4"], "FA3")])
def test_an_installed_one_that_passes_is_used(machine, names, chosen):
    for name in names:
        machine.install(name, right)
    machine.start()
    assert set(machine.calls) == {chosen} and attention.current_flash_attention_impl() == chosen
    assert not machine.told


@pytest.mark.parametrize(
    ("change", "reason"), [(wrong, "differs from its plain"), (refuses, "compute capability"), (None, "No module")]
)
def test_one_that_fails_is_dropped_with_a_warning(machine, change, reason):
    machine.install("FA4", change)
    machine.start()
    machine.start()
    (text,) = machine.told
    assert "FlashAttention-4 is installed but is not used" in text and reason in text
    assert flash_versions.in_use() == "FlashAttention-2" and machine.calls[-1] is None


def test_the_next_is_tried_after_one_that_fails(machine):
    machine.install("FA3", refuses)
    machine.install("FA4", right)
    machine.start()
    assert flash_versions.in_use() == "FlashAttention-4" and len(machine.told) == 1


def test_one_that_fails_for_a_later_model_is_dropped_too(machine):
    effects = [right]
    machine.install("FA3", lambda out: effects[-1](out))
    machine.install("FA4", right)  # it was not checked for the first model
    machine.start()
    effects.append(wrong)
    machine.start()
    machine.start()
    assert flash_versions.in_use() == "FlashAttention-2" and len(machine.told) == 1


def test_the_run_still_stops_if_torchs_own_is_wrong(machine, monkeypatch):
    machine.install("FA4", right)
    own = kernels.varlen_attn
    monkeypatch.setattr(kernels, "varlen_attn", lambda *arguments, **options: wrong(own(*arguments, **options)))
    with pytest.raises(RunError, match="flash_attention differs"):
        machine.start()
