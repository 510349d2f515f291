"""Entering what the controller and the workers measure into the usage record. One thread at a time may call it."""

import collections
import math
import time
from dataclasses import dataclass, field

from suite.common.json_log import LogRow
from suite.common.phases import BACKGROUND
from suite.config.config import Config
from suite.config.placement import Pool
from suite.device.flops import peak_flops
from suite.rpc.fleet import JOINED
from suite.rpc.messages import Hello
from suite.rpc.usage import PhaseSpan, Sample, Usage, Work
from suite.telemetry import timeline
from suite.telemetry.usage_record import (
    CONTROLLER,
    ByPhase,
    Event,
    PoolUsage,
    RankUsage,
    Steps,
    UsageRecord,
    Window,
    add,
    by_phase,
)

_FIRST_EVENTS, _MOST_EVENTS = 20, 200
_COMPARED = ("generate", "train", "reference", "teacher", "reward")  # the phases in which ranks do equal work
_AT_WORK = 0.5  # the utilisation above which a GPU's clock says something about its health

WorkerId = tuple[str, int]  # a pool's roles, and a rank


def roles_of(pool: Pool) -> str:
    return "+".join(pool.roles)


@dataclass
class _Step:
    """What has come in since the step began."""

    start: float
    first_span: int  # of the controller's
    seconds: dict[WorkerId, ByPhase] = field(default_factory=lambda: collections.defaultdict(dict))
    paging: dict[WorkerId, ByPhase] = field(default_factory=lambda: collections.defaultdict(dict))  # by the command's
    counts: ByPhase = field(default_factory=dict)
    memory: dict[str, int] = field(default_factory=dict)
    flops: float = 0.0


class UsageAccounting:
    def __init__(self, record: UsageRecord, config: Config, dtype: str, started: float) -> None:
        """This process has held its devices since `started`."""
        self.record = record
        self._has_peak = dtype != "float32"
        self._origin = started - record.elapsed
        self._roles = {pool.name: roles_of(pool) for pool in config.pools}
        self._gpus = {roles_of(pool): pool.gpus for pool in config.pools}
        self._stage_size = {pool.name: pool.gpus // _stages(config, pool) for pool in config.pools}
        self._offsets: dict[WorkerId, tuple[int, float]] = {}  # a worker's pid, and its clock's distance from the run's
        self._window_start = record.elapsed
        self._own: list[PhaseSpan] = [("start", record.elapsed, self.now())]  # the controller's, in this window
        self._spans: dict[WorkerId, list[PhaseSpan]] = collections.defaultdict(list)
        self._step: _Step | None = None

        before = {roles: pool_usage.gpus for roles, pool_usage in record.pools.items() if pool_usage.gpus}
        before.pop(JOINED, None)
        if (before, record.max_lag) != (self._gpus, config.max_lag):
            record.steps, record.ranks, record.max_lag = Steps(), {}, config.max_lag
        for pool_usage in record.pools.values():
            pool_usage.gpus = 0
        for pool in config.pools:
            pool_usage = record.pools.setdefault(roles_of(pool), PoolUsage())
            pool_usage.gpus = pool.gpus
            pool_usage.unit = _unit(config, pool)
            pool_usage.per_node = pool.slurm.gpus_per_node or 8

    def now(self) -> float:
        return time.perf_counter() - self._origin

    def advance(self) -> float:
        record, now = self.record, self.now()
        for pool_usage in record.pools.values():
            pool_usage.held += pool_usage.gpus * (now - record.elapsed)
        record.elapsed = now
        return now

    def resize(self, name: str, gpus: int) -> None:
        """For a pool whose GPUs come and go."""
        self.advance()
        self.record.pools.setdefault(name, PoolUsage()).gpus = gpus
        self._roles[name], self._gpus[name], self._stage_size[name] = name, max(gpus, 1), 1 << 30

    def event(self, kind: str, text: str) -> None:
        events = self.record.events
        events.append(Event(time.time(), self.now(), self.record.step, kind, text))
        if len(events) > _MOST_EVENTS:
            del events[_FIRST_EVENTS]

    def lap(self, name: str, start: float, end: float) -> None:
        """A stretch of the controller's main thread."""
        self._own.append((name, start - self._origin, end - self._origin))

    def seconds_in(self, phase: str) -> float:
        """The controller's, since the last step."""
        return by_phase(self._own).get(phase, 0.0)

    def validated(self, seconds: float) -> None:
        since = self.now() - seconds
        self._own = [("validate" if start + end > 2 * since else name, start, end) for name, start, end in self._own]

    def receive(self, worker: Hello, usage: Usage, arrived: float) -> tuple[str, float]:
        """Return the worker's roles, and what turns its clock into the run's."""
        if worker.pool not in self._roles:  # it is still starting
            self.resize(worker.pool, 0)
        roles = self._roles[worker.pool]
        place = (roles, worker.rank)
        offset = arrived - self._origin - usage.clock
        pid, least = self._offsets.get(place, (0, 0.0))
        offset = min(offset, least) if pid == worker.pid else offset  # that of the fastest message
        self._offsets[place] = worker.pid, offset

        pool_usage = self.record.pools[roles]
        ranks = self.record.ranks.setdefault(roles, {})
        pool_usage.device = usage.device or pool_usage.device
        if (rank := ranks.get(worker.rank)) is None or rank.node != worker.node:
            rank = ranks[worker.rank] = RankUsage(worker.node, worker.rank // self._stage_size[worker.pool])
        for sample in usage.samples:
            _enter_sample(sample, pool_usage, rank)
        if work := usage.work:
            self._spans[place] += [(name, start + offset, end + offset) for name, start, end in work.spans]
            self._enter_work(work, place, pool_usage, rank)
        return roles, offset

    def _enter_work(self, work: Work, place: WorkerId, pool_usage: PoolUsage, rank: RankUsage) -> None:
        seconds = by_phase(work.spans)
        add(pool_usage.seconds, seconds)
        _raise_peaks(pool_usage.memory, work.memory)
        if step := self._step:
            add(step.seconds[place], seconds)
            _raise_peaks(step.memory, work.memory)
            if work.phase == "train":
                step.flops += work.counts.get("flops", 0)
            add(step.counts, work.counts)
            if "page" in seconds:
                add(step.paging[place], {work.phase: seconds["page"]})
            if work.phase in _COMPARED:
                own, amount = rank.work.get(work.phase, (0.0, 0))
                rank.work[work.phase] = own + work.own_seconds, amount + work.amount

    def begin_step(self) -> None:
        self._step = _Step(self.now(), len(self._own))

    def end_step(self, row: LogRow, counts: ByPhase) -> LogRow:
        """Return the step's measurements. `counts` are the controller's."""
        step, totals = self._step, self.record.steps
        assert step
        seconds = by_phase(self._own[step.first_span :])
        _take_out_paging(seconds, step.paging)
        busy = {roles: _summed(step.seconds, roles, 1 / gpus) for roles, gpus in self._gpus.items()}
        trainers = self._roles["train"]
        peak = peak_flops(self.record.pools[trainers].device) if self._has_peak else None
        possible = (peak or 0) * busy[trainers].get("train", 0) * self._gpus[trainers]

        totals.count += 1
        totals.tokens += row.get("tokens") or 0
        totals.flops += step.flops
        totals.peak_flops += possible
        add(totals.seconds, seconds)
        add(totals.background, {name.removeprefix(BACKGROUND): counts[name] for name in counts if BACKGROUND in name})
        for roles, (_, slowest) in _busiest(step.seconds).items():
            add(totals.pools.setdefault(roles, {}), busy[roles])
            add(totals.slowest.setdefault(roles, {}), slowest)
        self.record.step = row["step"]
        self.end_window(row["step"])

        whole = row["step_time"]
        add(step.counts, counts)
        values = {f"time/{name}": round(value, 6) for name, value in seconds.items()}
        values |= {f"idle_share/{roles}": round(max(0, 1 - sum(busy[roles].values()) / whole), 4) for roles in busy}
        values |= {f"{name}_memory_gib": size / 2**30 for name, size in step.memory.items()}
        values |= {name: round(amount) for name, amount in step.counts.items() if name.endswith("_bytes")}
        values |= {name: round(value, 6) for name, value in counts.items() if BACKGROUND in name}
        if row.get("tokens"):
            values["tokens_per_second"] = round(row["tokens"] / whole, 2)
        if possible:
            values["mfu"] = round(step.flops / possible, 4)
        return values

    def end_window(self, step: int | None) -> None:
        end = self.advance()
        seconds = {place: by_phase(spans) for place, spans in self._spans.items()}
        ranks = {roles: rank for roles, (rank, _) in _busiest(seconds).items()}
        lanes = {CONTROLLER: self._own} | {roles: self._spans[roles, rank] for roles, rank in ranks.items()}
        totals = {roles: _summed(seconds, roles, 1 / gpus) for roles, gpus in self._gpus.items()}
        totals[CONTROLLER] = by_phase(self._own)
        add(self.record.controller, totals[CONTROLLER])
        window = Window(step, self._window_start, end, self._step.start if self._step else end, lanes, ranks)
        timeline.extend(self.record, window, totals)
        self._window_start, self._own, self._step = end, [], None
        self._spans.clear()


def _enter_sample(sample: Sample, pool_usage: PoolUsage, rank: RankUsage) -> None:
    if sample.energy_joules is not None:
        add(pool_usage.joules, {sample.phase: sample.energy_joules})
    if sample.utilisation is not None:
        total, count = pool_usage.utilisation.get(sample.phase, (0.0, 0))
        pool_usage.utilisation[sample.phase] = total + sample.utilisation, count + 1
    rank.hottest = max(rank.hottest, sample.temperature_celsius or 0)
    rank.ecc_corrected += sample.ecc_corrected or 0
    rank.ecc_uncorrected += sample.ecc_uncorrected or 0
    if sample.sm_clock_mhz and sample.phase != "wait" and (sample.utilisation is None or sample.utilisation > _AT_WORK):
        rank.busy_samples += 1
        rank.clock_mhz += sample.sm_clock_mhz
        for reason in sample.throttle_reasons or ():
            rank.throttled[reason] = rank.throttled.get(reason, 0) + 1


def _take_out_paging(seconds: ByPhase, paging: dict[WorkerId, ByPhase]) -> None:
    """The controller sees paging as part of the command that needed it. The slowest rank's counts."""
    for name in {name for own in paging.values() for name in own} & seconds.keys():
        moved = min(seconds[name], max(own.get(name, 0) for own in paging.values()))
        add(seconds, {name: -moved, "page": moved})


def _summed(seconds: dict[WorkerId, ByPhase], roles: str, scale: float) -> ByPhase:
    totals: ByPhase = {}
    for place, own in seconds.items():
        if place[0] == roles:
            add(totals, own, scale)
    return totals


def _busiest(seconds: dict[WorkerId, ByPhase]) -> dict[str, tuple[int, ByPhase]]:
    ordered = sorted(seconds.items(), key=lambda item: sum(item[1].values()))
    return {roles: (rank, own) for (roles, rank), own in ordered}


def _raise_peaks(peaks: dict[str, int], more: dict[str, int]) -> None:
    for name, size in more.items():
        peaks[name] = max(size, peaks.get(name, 0))


def _stages(config: Config, pool: Pool) -> int:
    return layout.pp if (layout := config.pool_layout(pool)) else 1


def _unit(config: Config, pool: Pool) -> int:
    layout = config.pool_layout(pool)
    model = math.lcm(layout.tp * layout.cp, layout.ep) * layout.pp if layout else 1
    return math.lcm(model, config.replica_size if "rollout" in pool.roles else 1, pool.nnodes or 1)
