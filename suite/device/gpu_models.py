"""The memory and the peak speeds of each model of GPU, found from a Slurm type or from the driver's name."""

import itertools
import re
from typing import NamedTuple


class GpuModel(NamedTuple):
    gigabytes: tuple[int, ...]  # of each kind that is sold under the name, smallest first
    teraflops: float | None = None  # bfloat16, without sparsity
    terabytes: float | None = None  # per second, from its memory; of the slowest kind
    nvlink: bool = False  # to all the GPUs of its node


_MODELS = {
    "t4 a4000": GpuModel((16,)),
    "v100": GpuModel((16, 32)),
    "a10g a5000 3090 4090": GpuModel((24,)),
    "5090": GpuModel((32,)),
    "a6000 6000ada": GpuModel((48,)),
    "pro6000": GpuModel((96,)),
    "a10": GpuModel((24,), 125, 0.6),
    "a30": GpuModel((24,), 165, 0.93),
    "a40": GpuModel((48,), 150, 0.7),
    "a100 a800": GpuModel((40, 80), 312, 1.55, nvlink=True),
    "l4": GpuModel((24,), 121, 0.3),
    "l20": GpuModel((48,), 119.5, 0.86),
    "l40": GpuModel((48,), 181, 0.86),
    "l40s": GpuModel((48,), 362, 0.86),
    "h20": GpuModel((96,), 148, 4.0, nvlink=True),
    "h203e": GpuModel((141,), 148, 4.8, nvlink=True),
    "h100 h800": GpuModel((80,), 989, 3.35, nvlink=True),
    "h100pcie h800pcie": GpuModel((80,), 756, 2.0),
    "h100nvl": GpuModel((94,), 835, 3.9),
    "h200": GpuModel((141,), 989, 4.8, nvlink=True),
    "h200nvl": GpuModel((141,), 835, 4.8),
    "gh200": GpuModel((96, 144), 989, 4.0, nvlink=True),
    "b200": GpuModel((180,), 2250, 7.7, nvlink=True),
    "b300": GpuModel((288,), 2250, 7.7, nvlink=True),
    "gb200": GpuModel((186,), 2500, 8.0, nvlink=True),
    "gb300": GpuModel((288,), 2500, 8.0, nvlink=True),
}
_BY_WORD = {word: model for words, model in _MODELS.items() for word in words.split()}


def find_model(name: str) -> GpuModel | None:
    """Two words that name a variant, such as "H100 NVL", win over one."""
    words = re.findall(r"[a-z\d]+", re.sub(r"nvidia|geforce|tesla|rtx", " ", name.lower()))
    pairs = map("".join, itertools.pairwise(words))
    return next((_BY_WORD[word] for word in (*pairs, *words) if word in _BY_WORD), None)
