"""How much memory a GPU has, from what a site calls it, and how much of it tensors may take."""

import re

from suite.config.slurm import SlurmSettings
from suite.device.gpu_models import find_model

GIB = 1 << 30
MARGIN = 0.1  # the share of a GPU that a layout must leave free to count as fitting: the estimate's tested error
USABLE = 0.95  # of what torch reserves: the allocator's blocks leave gaps


def sizes_of(slurm: SlurmSettings) -> tuple[int, ...]:
    """The bytes that its memory may have, smallest first; none for an unknown type. The plan assumes the smallest."""
    # A card of "80 GB" has between 80e9 bytes and 80 GiB: 79.6 GiB for an H100, but 45 GiB for an L40S of "48 GB".
    return tuple(size * 10**9 for size in _gigabytes(slurm))


def _gigabytes(slurm: SlurmSettings) -> tuple[int, ...]:
    if slurm.gpu_memory_gb:
        return (slurm.gpu_memory_gb,)
    name = (slurm.gpu_type or "").lower()
    name = re.sub(r"(?<=gh200).(120|480)gb", "", name)  # the memory of its CPU
    if found := re.findall(r"(?<![a-z\d])(\d{2,3})gb?(?![a-z\d])|(\d{1,3})gb(?![a-z\d])", name):
        return (int("".join(found[-1])),)
    model = find_model(name)
    return model.gigabytes if model else ()
