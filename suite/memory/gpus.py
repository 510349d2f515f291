"""How much memory a GPU has, from what a site calls it."""

import itertools
import re

from suite.config.slurm import SlurmSettings

GIB = 1 << 30
OVERHEAD = 3 * GIB  # outside torch's tensors: the CUDA context, NCCL's buffers and the libraries' workspaces
_USABLE = 0.95  # of the rest: the allocator's blocks leave gaps

# The makers' figures in GB, smallest first, for each model that is sold under the name.
_SIZES = {
    (16,): "t4 a4000",
    (16, 32): "v100",
    (24,): "a10 a10g a30 l4 a5000 3090 4090",
    (32,): "5090",
    (40, 80): "a100 a800",
    (48,): "a40 l20 l40 l40s a6000 6000ada",
    (80,): "h100 h800",
    (94,): "h100nvl",
    (96,): "h20 pro6000",
    (96, 144): "gh200",
    (141,): "h200",
    (180,): "b200",
    (186,): "gb200",
    (288,): "b300 gb300",
}


def room(size: float) -> float:
    """The bytes of tensors that a GPU of this size holds."""
    return (size - OVERHEAD) * _USABLE


def needed(tensors: float) -> float:
    """The inverse of `room`."""
    return tensors / _USABLE + OVERHEAD


def sizes_of(slurm: SlurmSettings) -> tuple[int, ...]:
    """The bytes that its memory may have, smallest first; none for an unknown type."""
    # A card of "80 GB" has between 80e9 bytes and 80 GiB: 79.6 GiB for an H100, but 45 GiB for an L40S of "48 GB".
    return tuple(size * 10**9 for size in _gigabytes(slurm))


def _gigabytes(slurm: SlurmSettings) -> tuple[int, ...]:
    if slurm.gpu_memory_gb:
        return (slurm.gpu_memory_gb,)
    name = (slurm.gpu_type or "").lower()
    if found := re.findall(r"(?<![a-z\d])(\d{2,3})gb?(?![a-z\d])|(\d{1,3})gb(?![a-z\d])", name):
        return (int("".join(found[-1])),)
    words = re.findall(r"[a-z\d]+", re.sub(r"nvidia|geforce|tesla|rtx", " ", name))
    for word in (*map("".join, itertools.pairwise(words)), *words):
        for sizes, names in _SIZES.items():
            if word in names.split():
                return sizes
    return ()
