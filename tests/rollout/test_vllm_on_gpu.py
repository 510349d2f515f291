"""What only vLLM's CUDA build meets, with stand-ins for the few things that are asked of it and of CUDA."""

import sys
from types import SimpleNamespace

import pytest
import torch

from suite.common import notices
from suite.common.errors import ConfigError
from suite.device.device import Device
from suite.rollout import vllm_engine
from suite.rollout.vllm_sleep import SleepingCache, SleepingWeights

GPU, CPU = Device(torch.device("cuda", 0), gpu=True), Device(torch.device("cpu"), gpu=False)


class Card:
    """torch's counters, which know nothing of sleep, and an engine with 100 bytes of weights and 500 of cache."""

    def __init__(self):
        self.allocated = self.peak = 600
        self.pointer_to_data = {
            1: SimpleNamespace(tag="weights", is_asleep=False),
            2: SimpleNamespace(tag="kv_cache", is_asleep=False),
        }

    def use(self, size):
        self.peak = max(self.peak, self.allocated + size)

    def reset_peak(self):
        self.peak = self.allocated

    def snapshot(self):
        sizes = {1: 100, 2: 500, 3: self.allocated - 600}
        return [{"address": address, "allocated_size": size} for address, size in sizes.items()]

    def sleep(self, level):
        for data in self.pointer_to_data.values():
            data.is_asleep = True

    def wake_up(self, tags):
        for data in self.pointer_to_data.values():
            data.is_asleep &= data.tag not in tags


def test_the_peak_of_memory_leaves_out_what_sleeps(monkeypatch):
    card, device = Card(), Device(GPU.handle, gpu=True)
    cumem = SimpleNamespace(CuMemAllocator=SimpleNamespace(get_instance=lambda: card))
    monkeypatch.setitem(sys.modules, "vllm.device_allocator.cumem", cumem)
    monkeypatch.setattr(torch.cuda, "max_memory_allocated", lambda: card.peak)
    monkeypatch.setattr(torch.cuda, "reset_peak_memory_stats", card.reset_peak)
    monkeypatch.setattr(torch.cuda, "memory_snapshot", card.snapshot)
    weights = SleepingWeights(card, level=2, device=device)

    card.use(20)
    weights.release()
    assert device.take_peak_memory() == 620  # from before it slept
    card.use(700)
    assert device.take_peak_memory() == 700
    weights.allocate()
    card.use(30)
    assert device.take_peak_memory() == 130
    SleepingCache(weights).allocate()
    assert device.take_peak_memory() == 600


@pytest.fixture
def platform(monkeypatch):
    def choose(name):
        found = SimpleNamespace(is_unspecified=lambda: name is None, is_cpu=lambda: name == "cpu")
        monkeypatch.setitem(sys.modules, "vllm.platforms", SimpleNamespace(current_platform=found))

    return choose


def test_a_build_for_gpus_is_refused_without_one_as_it_is_imported(platform, monkeypatch):
    platform(None)
    monkeypatch.setattr(vllm_engine.os, "environ", dict(vllm_engine.os.environ))
    with pytest.raises(ConfigError, match="built for GPUs and finds none.*built-in sampler"):
        vllm_engine.import_vllm("127.0.0.1")


@pytest.mark.parametrize(("name", "right", "wrong"), [("cpu", CPU, GPU), ("cuda", GPU, CPU)])
def test_a_build_must_suit_the_runs_device(platform, name, right, wrong):
    platform(name)
    assert vllm_engine.platform_problem(right) is None
    assert "this vLLM is built for" in vllm_engine.platform_problem(wrong)


def test_missing_kernels_are_noted_and_a_missing_compiler_is_refused(monkeypatch, tmp_path):
    monkeypatch.setattr(notices, "_listeners", [(noted := []).append])
    monkeypatch.setattr(vllm_engine, "find_spec", lambda name: name == "flashinfer")
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda: (9, 0))
    vllm_engine._check_build_tools()
    assert len(noted) == 1 and "vllm download-kernels" in noted[0]
    monkeypatch.setenv("CC", str(tmp_path / "cc"))
    with pytest.raises(ConfigError, match="vLLM compiles kernels as it starts. No C compiler"):
        vllm_engine._check_build_tools()
