"""The speeds that the estimates assume. None was measured by this project."""

from dataclasses import dataclass

from suite.config.slurm import SlurmSettings
from suite.device.gpu_models import GpuModel, find_model

ASSUMED_GPU = "h100"  # where the type is unknown

# Bytes per second.
NETWORK = 45e9  # for each GPU
HOST_LINK = 25e9
HOST_MEMORY = 50e9  # for one worker's threads
WEIGHTS_OVER_TCP = 3e9
COLLECTIVE_LATENCY = 1e-5  # seconds

_H100_TERAFLOPS, _H100_TERABYTES = 989, 3.35


@dataclass(frozen=True)
class Rates:
    """What one GPU achieves per second, in FLOPs or bytes."""

    products: float
    grouped_products: float
    attention_forward: float
    attention_backward: float
    memory: float
    peers: float  # to the other GPUs of its node
    node: int  # the most GPUs that a node has

    @classmethod
    def of(cls, slurm: SlurmSettings, node: int) -> "Rates":
        """Every GPU is taken to reach the same share of its stated peaks as an H100 does."""
        gpu = known_gpu(slurm) or find_model(ASSUMED_GPU)
        assert gpu and gpu.teraflops and gpu.terabytes
        arithmetic = gpu.teraflops / _H100_TERAFLOPS
        return cls(
            products=700e12 * arithmetic,
            grouped_products=500e12 * arithmetic,
            attention_forward=330e12 * arithmetic,
            attention_backward=290e12 * arithmetic,
            memory=2.6e12 * gpu.terabytes / _H100_TERABYTES,
            peers=330e9 if gpu.nvlink else HOST_LINK,
            node=node,
        )

    def link(self, span: int) -> float:
        """Within a group that is spread over `span` consecutive ranks."""
        return self.peers if span <= self.node else min(self.peers, NETWORK)

    def exchange(self, size: float, ranks: int, span: int) -> float:
        """The seconds of an all-gather, a reduce-scatter or an all-to-all of `size` bytes. An all-reduce is two."""
        return COLLECTIVE_LATENCY + (1 - 1 / ranks) * size / self.link(span) if ranks > 1 else 0


def known_gpu(slurm: SlurmSettings) -> GpuModel | None:
    gpu = find_model(slurm.gpu_type or "")
    return gpu if gpu and gpu.teraflops else None
