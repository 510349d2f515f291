"""A worker's half of `hetsuite doctor`."""

from suite.common.errors import ConfigError, RunError
from suite.config.config import Config
from suite.device import driver
from suite.device.device import Device, visible_gpus
from suite.rpc.messages import Checked


def run(name: str, config: Config, device: Device | None) -> Checked:
    """`device` is None if the worker could not be given one."""
    try:
        return _CHECKS[name](config, device)
    except (ConfigError, RunError) as error:
        return Checked("failed", str(error))


def _driver(config: Config, device: Device | None) -> Checked:
    if device and not device.gpu:
        return Checked("skipped", "these workers use no GPU")
    if visible_gpus():
        return Checked("ok", driver.describe_driver())
    problem = driver.why_no_gpus() or "No GPU is visible. Check the allocation, `nvidia-smi` and CUDA_VISIBLE_DEVICES"
    return Checked("failed", f"{problem}.")


_CHECKS = {"driver": _driver}
