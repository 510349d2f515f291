"""The real bindings, against a stand-in for the driver's library."""

import ctypes
import itertools
import queue
import time
from types import SimpleNamespace

import pynvml
import pytest
import torch

from suite.common.phases import count, phase
from suite.device.device import Device
from suite.rpc.messages import Publish
from suite.telemetry.nvml import Gpu, Unreadable
from suite.telemetry.worker_monitor import WorkerMonitor
from tests.support.simulation import configure

UUIDS = [f"{letter * 8}-0000-0000-0000-000000000000" for letter in "abcd"]


@pytest.fixture
def worker(tmp_path, monkeypatch):
    """Start a monitor on a CUDA index. In place of CUDA, torch's reading of CUDA_VISIBLE_DEVICES picks the card."""

    def properties(device):
        return SimpleNamespace(name="NVIDIA H100", uuid=UUIDS[torch.cuda._get_nvml_device_index(device.index)])

    monkeypatch.setattr(torch.cuda, "get_device_properties", properties)
    monkeypatch.setattr(Device, "take_peak_memory", lambda _: 0)
    monkeypatch.setattr(torch.cuda, "memory_reserved", lambda _: 2**29)
    monkeypatch.setattr(Device, "synchronize", lambda _: pytest.fail("measuring must not wait for the device"))
    monkeypatch.setattr("suite.telemetry.worker_monitor._SAMPLES_HELD", 1)
    monkeypatch.setattr("suite.common.phases._listeners", [])
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0,1,2,3")
    gauges = []

    def start(index):
        sent = queue.SimpleQueue()
        gauges.append(monitor := WorkerMonitor("train", 0, sent.put))
        device = Device(torch.device("cpu"), False) if index is None else Device(torch.device("cuda", index), True)
        monitor.start(configure(tmp_path, telemetry_seconds=0.1), device)
        return monitor, iter(lambda: sent.get(timeout=60), None)

    yield start
    for monitor in gauges:
        monitor.monitor.stop()
        monitor._watch.detach()


def samples(usages):
    return (sample for usage in usages for sample in usage.samples)


@pytest.mark.parametrize("driver", ["NEW_DRIVER", "OLD_DRIVER"], indirect=True)
def test_every_field_is_read_in_its_unit(driver, monkeypatch):
    monkeypatch.setattr(time, "perf_counter", lambda: 10.0)
    gpu = Gpu(UUIDS[2])
    driver.run_for(2, 4)
    driver.throttle(2, pynvml.nvmlClocksEventReasonHwThermalSlowdown | pynvml.nvmlClocksEventReasonSwPowerCap | 1)
    monkeypatch.setattr(time, "perf_counter", lambda: 14.0)
    assert gpu.read() == dict(
        utilisation=0.92, memory_gib=3, power_watts=300, energy_joules=pytest.approx(1200), temperature_celsius=62,
        sm_clock_mhz=1002, memory_clock_mhz=2002, throttle_reasons=["heat", "power cap"],
        ecc_corrected=12, ecc_uncorrected=4, pcie_tx_mb_per_second=4, pcie_rx_mb_per_second=8,
        nvlink_tx_mb_per_second=pytest.approx(18 * 1.024), nvlink_rx_mb_per_second=pytest.approx(36 * 1.024),
    )  # fmt: skip


@pytest.mark.parametrize(
    ("visible", "cards"), [("2,3", [2, 3]), ("3,0", [3, 0]), (f"GPU-{UUIDS[3]},GPU-bbbb", [3, 1])], ids=str
)
def test_a_worker_samples_its_own_card(driver, worker, monkeypatch, visible, cards):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    assert [next(samples(worker(index)[1])).memory_gib for index in (0, 1)] == [card + 1 for card in cards]


def test_with_no_visible_card_only_the_machine_is_sampled(driver, worker, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    sample = next(samples(worker(None)[1]))
    assert (sample.memory_gib, sample.problem, pynvml.nvmlLib) == (None, None, None)
    assert 0 <= sample.host_cpu <= 1 and sample.host_memory_gib > 0 and sample.process_memory_gib > 0


def test_a_mig_instance_is_found_and_an_unknown_card_is_not(driver):
    assert Gpu("instance").read()["memory_gib"] == 4
    with pytest.raises(Unreadable, match="Not Found"):
        Gpu("unknown")


def test_an_unsupported_field_is_left_out_and_a_passing_error_skips_one_reading(driver):
    driver.fail(0, b"FieldValues", pynvml.NVML_ERROR_NOT_SUPPORTED)
    gpu = Gpu(UUIDS[0])
    driver.fail(0, b"Energy", pynvml.NVML_ERROR_UNKNOWN)
    driver.run_for(0, 1)
    values = gpu.read()
    assert values["power_watts"] == 100 and not {"energy_joules", "nvlink_tx_mb_per_second"} & values.keys()
    driver.fail(0, b"", 0)
    driver.run_for(0, 2)
    assert gpu.read()["energy_joules"] == pytest.approx(300)


def test_energy_comes_from_power_where_there_is_no_counter(driver, monkeypatch):
    driver.fail(1, b"Energy", pynvml.NVML_ERROR_NOT_SUPPORTED)
    monkeypatch.setattr(time, "perf_counter", lambda: 10.0)
    gpu = Gpu(UUIDS[1])
    monkeypatch.setattr(time, "perf_counter", lambda: 13.0)
    assert gpu.read()["energy_joules"] == 600


@pytest.mark.parametrize("fault", ["no library", "no driver", "lost"])
def test_a_worker_goes_on_without_nvml(driver, worker, monkeypatch, fault):
    if fault == "no library":
        monkeypatch.setattr(pynvml, "CDLL", lambda _: ctypes.CDLL("absent.so"))
    driver.fail_init(pynvml.NVML_ERROR_DRIVER_NOT_LOADED if fault == "no driver" else 0)
    monitor, usages = worker(1)
    if fault == "lost":
        assert next(samples(usages)).power_watts == 200
        driver.fail(1, b"", pynvml.NVML_ERROR_GPU_IS_LOST)
    problem = next(sample.problem for sample in samples(usages) if sample.problem)
    assert {"no library": "Library Not Found", "no driver": "Driver Not Loaded", "lost": "lost"}[fault] in problem

    with monitor.measuring(Publish(0, True)):
        later = next(sample for sample in samples(usages) if sample.phase == "publish")
    assert later.process_memory_gib and (later.power_watts, later.problem) == (None, None)
    assert next(usage.work for usage in usages if usage.work).phase == "publish"


def test_peak_memory_is_taken_for_each_phase(driver, worker, monkeypatch):
    monitor, usages = worker(0)
    peaks = iter([99, 5, 9, 7])  # while waiting, then before, in and after paging
    monkeypatch.setattr(Device, "take_peak_memory", lambda _: next(peaks))
    with monitor.measuring(Publish(0, True)), phase("page"):
        count("paged_bytes", 64)
    work = next(usage.work for usage in usages if usage.work)
    work.memory.pop("outside_torch", None)  # if a sample was taken by now
    assert (work.memory, work.counts["paged_bytes"]) == ({"publish": 7, "page": 9}, 64)
    assert [span[0] for span in work.spans] == ["publish", "page", "publish"]


def test_memory_outside_torch_is_nvmls_use_less_torchs_reserve(driver, worker):
    monitor, usages = worker(2)
    assert next(samples(usages)).outside_torch_gib == 3 - 0.5
    with monitor.measuring(Publish(0, True)):
        pass
    assert next(usage.work for usage in usages if usage.work).memory == {"outside_torch": 2.5 * 2**30}
    monitor._device.set_unmapped(2**28)  # vLLM sleeps
    assert next(sample for sample in samples(usages) if sample.outside_torch_gib != 2.5).outside_torch_gib == 2.75


@pytest.mark.parametrize("reserves", [itertools.count(), itertools.repeat(2**36)], ids=["changing", "above the use"])
def test_a_reserve_that_cannot_be_trusted_gives_no_figure(driver, worker, monkeypatch, reserves):
    monkeypatch.setattr(torch.cuda, "memory_reserved", lambda _: next(reserves))
    sample = next(samples(worker(2)[1]))
    assert (sample.memory_gib, sample.outside_torch_gib) == (3, None)
