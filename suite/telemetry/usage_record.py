"""usage.json: where a run's time went, over all its restarts and requeues. Its size does not grow with the steps.

Times are on the run's own clock, which counts the seconds that it held its devices and stands still in the queue.
"""

from pathlib import Path
from typing import Literal

import msgspec
from msgspec import Struct

from suite.rpc.usage import PhaseSpan

FORMAT_VERSION = 1
FILE = "usage.json"
CONTROLLER = "controller"  # its lane, and the phase of its own work: reading rows, packing, advantages

ByPhase = dict[str, float]
State = Literal["running", "completed", "failed", "stopped"]


class PoolUsage(Struct):
    """Of one pool. The sums are over its ranks."""

    gpus: int = 0  # now
    unit: int = 1  # what its layout lets `gpus` be a multiple of
    per_node: int = 8
    device: str | None = None
    held: float = 0.0  # GPU-seconds
    seconds: ByPhase = {}  # of those, the ones in a command
    joules: ByPhase = {}
    utilisation: dict[str, tuple[float, int]] = {}  # the sum of the samples, and their number
    memory: dict[str, int] = {}  # the peak of allocated bytes


class RankUsage(Struct, omit_defaults=True):
    """Since it came to this node."""

    node: str
    stage: int  # of the pipeline
    work: dict[str, tuple[float, int]] = {}  # by phase: its own seconds, and the tokens or completions done in them
    busy_samples: int = 0
    clock_mhz: float = 0.0  # summed over those
    throttled: dict[str, int] = {}  # of those, by reason
    hottest: float = 0.0
    ecc_corrected: int = 0
    ecc_uncorrected: int = 0


class Steps(Struct):
    """Sums over the steps taken with the present placement."""

    count: int = 0
    seconds: ByPhase = {}  # they add up to the steps' time
    background: ByPhase = {}  # of the controller's other threads
    pools: dict[str, ByPhase] = {}  # of the mean rank
    slowest: dict[str, ByPhase] = {}  # of each step's busiest rank
    tokens: float = 0.0
    flops: float = 0.0
    peak_flops: float = 0.0  # what the GPUs could have done in the train phase


class Window(Struct):
    """A step and what came before it, in detail."""

    step: int | None  # None: it ended without one
    start: float
    end: float
    step_start: float
    lanes: dict[str, list[PhaseSpan]]  # a pool's are those of its busiest rank
    ranks: dict[str, int]


class Stretch(Struct):
    """Consecutive windows, summed."""

    start: float
    end: float
    windows: int = 0
    lanes: dict[str, ByPhase] = {}  # of the mean rank


class Event(Struct):
    time: float  # Unix
    elapsed: float
    step: int
    kind: str
    text: str


class Shown(Struct):
    """A prompt with its best and its worst completion."""

    step: int
    prompt: str
    completions: list[tuple[str, float | None]]
    images: list[str] = []  # the paths of the first few that the model saw


class UsageRecord(Struct, kw_only=True):
    format_version: int = FORMAT_VERSION
    run_id: str
    experiment: str  # a hash of the settings
    title: str = ""
    state: State = "running"
    written: float = 0.0  # Unix
    job_ids: list[str] = []
    step: int = 0
    steps_in_all: int = 0
    max_lag: int = 0
    elapsed: float = 0.0
    controller: ByPhase = {}  # over the whole run
    pools: dict[str, PoolUsage] = {}  # by their roles, such as "train+rollout"
    ranks: dict[str, dict[int, RankUsage]] = {}
    steps: Steps = msgspec.field(default_factory=Steps)
    windows: list[Window] = []  # the first and the last ones
    stretches: list[Stretch] = []  # the whole run
    windows_per_stretch: int = 1
    events: list[Event] = []
    shown: list[Shown] = []
    sample_stride: int = 1  # telemetry.jsonl keeps one in so many samples


def read_usage(folder: Path) -> UsageRecord | None:
    """None if there is none. Raise ValueError for one that cannot be used."""
    try:
        values = msgspec.json.decode((folder / FILE).read_bytes(), type=dict)
        if (version := values.get("format_version")) != FORMAT_VERSION:
            raise ValueError(f"{FILE} has format {version}, and this hetsuite reads {FORMAT_VERSION}")
        return msgspec.convert(values, UsageRecord, str_keys=True)
    except FileNotFoundError:
        return None
    except msgspec.MsgspecError as error:
        raise ValueError(f"{FILE} is damaged ({error})") from None


def add(totals: ByPhase, more: ByPhase, scale: float = 1.0) -> None:
    for name, value in more.items():
        totals[name] = totals.get(name, 0.0) + value * scale


def by_phase(spans: list[PhaseSpan]) -> ByPhase:
    totals: ByPhase = {}
    for name, start, end in spans:
        totals[name] = totals.get(name, 0.0) + end - start
    return totals
