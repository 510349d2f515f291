"""What a role asks of Slurm. Every value is checked to be safe on an #SBATCH line."""

import re
from typing import Annotated, Any

from pydantic import AfterValidator, field_validator

from suite.config.settings import Count, Settings


def _slurm_name(text: str) -> str:
    if not re.fullmatch(r"[\w.,:@+&|*()\[\]/-]+", text, re.ASCII):
        raise ValueError("Slurm's names hold no spaces, quotes or signs such as $, % and #")
    return text


Name = Annotated[str, AfterValidator(_slurm_name)]


def seconds(limit: str) -> int:
    """A time in one of Slurm's six forms: M, M:S, H:M:S, D-H, D-H:M, D-H:M:S."""
    match = re.fullmatch(r"(?:(\d+)-)?(\d+(?::\d+){0,2})", limit.strip(), re.ASCII)
    if not match:
        raise ValueError("write it as 12:00:00 (hours, minutes, seconds), 2-00:00:00 (days) or 90 (minutes)")
    parts = [int(part) for part in match[2].split(":")]
    units = (3600, 60, 1) if match[1] or len(parts) == 3 else (60, 1)
    return int(match[1] or 0) * 86400 + sum(part * unit for part, unit in zip(parts, units, strict=False))


class SlurmSettings(Settings):
    account: Name | None = None
    partition: Name | None = None
    qos: Name | None = None
    reservation: Name | None = None
    constraint: Name | None = None
    job_name: Name | None = None
    time: str | None = None
    gpu_type: Name | None = None
    gpus_per_node: Count | None = None
    cpus_per_gpu: Count | None = None
    mem: str | None = None
    requeue: bool = True

    @field_validator("time")
    @classmethod
    def _as_clock(cls, limit: str | None) -> str | None:
        if limit is None:
            return None
        if not (total := seconds(limit)):
            raise ValueError("it must be above zero. Leave it out to get the partition's default")
        return f"{total // 3600:02}:{total // 60 % 60:02}:{total % 60:02}"

    @field_validator("mem")
    @classmethod
    def _with_unit(cls, size: str | None) -> Any:
        match = re.fullmatch(r"(\d+) ?(?:([KMGT])I?B?)?", (size or "").strip().upper(), re.ASCII)
        if size is not None and not match:
            raise ValueError("write the memory per node as a whole number and a unit, such as 64G or 500M")
        return match and match[1] + (match[2] or "M")
