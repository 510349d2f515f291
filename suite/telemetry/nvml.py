"""Reading one GPU through NVML."""

import time
from collections.abc import Callable
from typing import Any

import pynvml as nvml

# An idle GPU and clocks that the site has set on purpose are not throttling.
_THROTTLES = {0x4: "power cap", 0x8: "hardware slowdown", 0x20: "heat", 0x40: "heat", 0x80: "power brake"}
_NEVER = nvml.NVML_ERROR_NOT_SUPPORTED, nvml.NVML_ERROR_NO_PERMISSION, nvml.NVML_ERROR_FUNCTION_NOT_FOUND
_ALL_LINKS = 0xFFFFFFFF


class Unreadable(Exception):
    """There is no driver, or the GPU is gone."""


def _throttles(handle: Any) -> list[str]:
    try:
        bits = nvml.nvmlDeviceGetCurrentClocksEventReasons(handle)
    except nvml.NVMLError_FunctionNotFound:  # its name before driver 535
        bits = nvml.nvmlDeviceGetCurrentClocksThrottleReasons(handle)
    return sorted({reason for bit, reason in _THROTTLES.items() if bits & bit})


def _ecc(handle: Any, kind: int) -> int:
    return nvml.nvmlDeviceGetTotalEccErrors(handle, kind, nvml.NVML_VOLATILE_ECC)


def _nvlink_mb(handle: Any, field: int) -> float:
    (result,) = nvml.nvmlDeviceGetFieldValues(handle, [(field, _ALL_LINKS)])
    if result.nvmlReturn != nvml.NVML_SUCCESS:
        raise nvml.NVMLError(result.nvmlReturn)
    return result.value.ullVal * 1024 / 1e6


Readers = dict[str, Callable[[Any], Any]]
_LEVELS: Readers = {
    "utilisation": lambda gpu: nvml.nvmlDeviceGetUtilizationRates(gpu).gpu / 100,
    "memory_gib": lambda gpu: nvml.nvmlDeviceGetMemoryInfo(gpu).used / 2**30,
    "power_watts": lambda gpu: nvml.nvmlDeviceGetPowerUsage(gpu) / 1000,
    "temperature_celsius": lambda gpu: nvml.nvmlDeviceGetTemperature(gpu, nvml.NVML_TEMPERATURE_GPU),
    "sm_clock_mhz": lambda gpu: nvml.nvmlDeviceGetClockInfo(gpu, nvml.NVML_CLOCK_SM),
    "memory_clock_mhz": lambda gpu: nvml.nvmlDeviceGetClockInfo(gpu, nvml.NVML_CLOCK_MEM),
    "throttle_reasons": _throttles,
    # Each of these two takes 20 ms, without the GIL.
    "pcie_tx_mb_per_second": lambda gpu: nvml.nvmlDeviceGetPcieThroughput(gpu, nvml.NVML_PCIE_UTIL_TX_BYTES) / 1000,
    "pcie_rx_mb_per_second": lambda gpu: nvml.nvmlDeviceGetPcieThroughput(gpu, nvml.NVML_PCIE_UTIL_RX_BYTES) / 1000,
}
_COUNTERS: Readers = {  # they count from when the driver was loaded
    "energy_joules": lambda gpu: nvml.nvmlDeviceGetTotalEnergyConsumption(gpu) / 1000,
    "ecc_corrected": lambda gpu: _ecc(gpu, nvml.NVML_MEMORY_ERROR_TYPE_CORRECTED),
    "ecc_uncorrected": lambda gpu: _ecc(gpu, nvml.NVML_MEMORY_ERROR_TYPE_UNCORRECTED),
    "nvlink_tx_mb_per_second": lambda gpu: _nvlink_mb(gpu, nvml.NVML_FI_DEV_NVLINK_THROUGHPUT_DATA_TX),
    "nvlink_rx_mb_per_second": lambda gpu: _nvlink_mb(gpu, nvml.NVML_FI_DEV_NVLINK_THROUGHPUT_DATA_RX),
}


class Gpu:
    def __init__(self, uuid: str) -> None:
        """`uuid` is CUDA's. An index would not do: NVML ignores CUDA_VISIBLE_DEVICES and has an order of its own."""
        try:
            nvml.nvmlInit()
            try:
                self._handle = nvml.nvmlDeviceGetHandleByUUID(f"GPU-{uuid}")
            except nvml.NVMLError_NotFound:
                self._handle = nvml.nvmlDeviceGetHandleByUUID(f"MIG-{uuid}")
        except nvml.NVMLError as error:
            raise Unreadable(f"NVML cannot open the GPU ({error})") from None
        self._readers = _LEVELS | _COUNTERS
        self._counters: dict[str, tuple[float, float]] = {}  # each one's last value and its time
        self._last = time.perf_counter()
        self.read()  # to start the counters

    def read(self) -> dict[str, Any]:
        """The fields of a Sample that this GPU has."""
        values, now = self._query(), time.perf_counter()
        for name in _COUNTERS.keys() & values.keys():
            total = values.pop(name)
            before, then = self._counters.get(name, (total, now))
            self._counters[name] = total, now
            if now > then and total >= before:  # else it is new, or was reset
                values[name] = (total - before) / (now - then) if name.endswith("_per_second") else total - before
        if "energy_joules" not in self._readers and "power_watts" in values:
            values["energy_joules"] = values["power_watts"] * (now - self._last)
        self._last = now
        return values

    def _query(self) -> dict[str, Any]:
        values = {}
        for name, reader in list(self._readers.items()):
            try:
                values[name] = reader(self._handle)
            except nvml.NVMLError_GpuIsLost:
                raise Unreadable("the GPU is lost, says NVML") from None
            except nvml.NVMLError as error:
                if error.value in _NEVER:
                    del self._readers[name]
        return values
