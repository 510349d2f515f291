"""What a worker tells the controller about its time and its device."""

from msgspec import Struct

PhaseSpan = tuple[str, float, float]  # a phase, its start and its end


class Sample(Struct, omit_defaults=True):
    """One reading of a process, its GPU and its machine. What could not be read is None."""

    clock: float
    phase: str
    utilisation: float | None = None  # the share of time in which a kernel ran
    memory_gib: float | None = None
    outside_torch_gib: float | None = None  # of that, what torch's allocator does not hold: CUDA's context and NCCL's
    power_watts: float | None = None
    energy_joules: float | None = None  # since the sample before, as are the ECC errors
    temperature_celsius: float | None = None
    sm_clock_mhz: float | None = None
    memory_clock_mhz: float | None = None
    throttle_reasons: list[str] | None = None
    ecc_corrected: int | None = None
    ecc_uncorrected: int | None = None
    pcie_tx_mb_per_second: float | None = None
    pcie_rx_mb_per_second: float | None = None
    nvlink_tx_mb_per_second: float | None = None
    nvlink_rx_mb_per_second: float | None = None
    process_memory_gib: float | None = None
    host_cpu: float | None = None  # the busy share of all the machine's cores
    host_memory_gib: float | None = None
    problem: str | None = None  # in one sample only: why the GPU is no longer read


class Work(Struct):
    """One command."""

    phase: str
    spans: list[PhaseSpan]
    memory: dict[str, int] = {}  # the peak of allocated bytes, by phase; and the latest `outside_torch`
    counts: dict[str, float] = {}  # `flops`, `paged_bytes`, `published_bytes`
    own_seconds: float = 0.0  # until it had to wait for other data-parallel ranks
    amount: int = 0  # tokens computed, or completions asked for


class Usage(Struct, tag=True):
    clock: float  # the sender's, at sending; machines' clocks need not agree
    device: str | None = None  # the GPU's name
    work: Work | None = None
    samples: list[Sample] = []
