"""What was counted, and the rates that turn counts into estimated times."""

import collections
import weakref
from dataclasses import dataclass

# Assumed for an H100, per second. None was measured by this project.
RATES = {
    "peak FLOP": 989e12,
    "product FLOP": 700e12,
    "grouped product FLOP": 500e12,
    "attention forward FLOP": 330e12,
    "attention backward FLOP": 290e12,
    "memory bytes": 2.6e12,
    "NVLink bytes": 330e9,
    "network bytes": 45e9,
    "host link bytes": 25e9,
}
COLLECTIVE_LATENCY = 1e-5  # seconds
GPUS_PER_NODE = 8


@dataclass
class Tally:
    calls: float = 0
    flops: float = 0
    bytes: float = 0
    seconds: float = 0


class Ledger:
    """Work, by section, kind and name; and the bytes of the storages that are alive."""

    def __init__(self):
        self.live = 0
        self._sizes = {}
        self.reset()

    def reset(self):
        self.section = "once"  # or "microbatches"
        self.work = collections.defaultdict(Tally)
        self.peaks = {"once": self.live, "microbatches": 0}

    def charge(self, kind, name, *, flops=0, size=0, seconds=0, section=None):
        tally = self.work[section or self.section, kind, name]
        tally.calls += 1
        tally.flops += flops
        tally.bytes += size
        tally.seconds += seconds

    def kernel(self, kind, name, size, flops=0, rate="peak FLOP"):
        """It takes as long as its arithmetic or its memory traffic, whichever is slower."""
        seconds = max(flops / RATES[rate], size / RATES["memory bytes"])
        self.charge(kind, name, flops=flops, size=size, seconds=seconds)

    def track(self, storage):
        """Note a storage that may be new, or resized."""
        key = storage._cdata
        if key not in self._sizes:
            weakref.finalize(storage, self._release, key)
        self.live += storage.nbytes() - self._sizes.get(key, 0)
        self._sizes[key] = storage.nbytes()
        self.peaks[self.section] = max(self.peaks[self.section], self.live)

    def _release(self, key):
        self.live -= self._sizes.pop(key)
