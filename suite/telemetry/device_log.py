"""telemetry.jsonl: the samples of every GPU and machine. When it is full, every second one of each rank goes."""

import collections
import time
from pathlib import Path

import msgspec

from suite.common.json_log import JsonlLog, LogRow
from suite.rpc.usage import Sample
from suite.telemetry.usage_record import UsageRecord

FILE = "telemetry.jsonl"
MOST_ROWS = 20_000


class DeviceLog:
    def __init__(self, folder: Path, record: UsageRecord) -> None:
        self._file, self._record = JsonlLog(folder / FILE), record
        self._seen: collections.Counter[tuple[str, int]] = collections.Counter()
        self._unwritten: collections.deque[LogRow] = collections.deque(maxlen=MOST_ROWS)
        self._rows: int | None = None  # in the file

    def add(self, sample: Sample, role: str, rank: int, node: str, elapsed: float, age: float) -> None:
        """`elapsed` is the sample's time on the run's clock, which was `age` seconds ago."""
        seen = self._seen[role, rank]
        self._seen[role, rank] += 1
        if seen % self._record.sample_stride == 0 or sample.problem:
            values = msgspec.to_builtins(sample)
            del values["clock"]
            when = {"time": round(time.time() - age, 2), "elapsed": round(elapsed, 2), "step": self._record.step}
            self._unwritten.append(when | {"role": role, "rank": rank, "node": node} | values)

    def write(self) -> None:
        """One thread may call this while another adds."""
        if self._rows is None:
            self._rows = sum(1 for _ in self._file)
        rows = [self._unwritten.popleft() for _ in range(len(self._unwritten))]
        if self._rows + len(rows) <= MOST_ROWS:
            self._file.append(rows)
            self._rows += len(rows)
            return
        rows = _halved([*self._file, *rows])
        self._record.sample_stride *= 2
        self._file.rewrite(rows[-MOST_ROWS:])
        self._rows = min(len(rows), MOST_ROWS)


def _halved(rows: list[LogRow]) -> list[LogRow]:
    seen: collections.Counter[tuple[str, int]] = collections.Counter()
    kept = []
    for row in rows:
        seen[place := (row["role"], row["rank"])] += 1
        if seen[place] % 2:
            kept.append(row)
    return kept
