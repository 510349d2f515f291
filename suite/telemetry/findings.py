"""What a run's measurements say: which phase is slowest, who waits, which rank lags, and how else to split the GPUs."""

import itertools
import math
import statistics
from collections.abc import Iterator
from typing import NamedTuple

from suite.rpc.fleet import JOINED
from suite.telemetry.units import duration
from suite.telemetry.usage_record import CONTROLLER, ByPhase, RankUsage, UsageRecord, add

_SLOW = 1.25  # times as long as its peers
_LOW_CLOCK = 0.9  # of its peers'
_OFTEN = 0.05  # of a GPU's busy samples
_FEWEST_STEPS, _FEWEST_SAMPLES = 3, 5
_WORTHWHILE = 0.95  # of the step's present time
_MOST_RANKS = 4  # named for one reason
_SHARED_OUT = ("generate", "train", "reference", "teacher", "reward")  # the phases that more GPUs make shorter
_VERBS = ("generate", "train", "publish", "page", "save")

_REMEDIES = {
    "generate": "More `rollout.gpus`, `use_vllm` or a lower `max_completion_length` would shorten it.",
    "reward": "More `reward_workers` with `split_rewards: true`, or a faster reward, would shorten it.",
    "tool": "Faster tools or a faster environment would shorten it.",
    "train": "More `train.gpus`, or a larger `max_tokens_per_microbatch` if memory allows, would shorten it.",
    "reference": "A larger `max_tokens_per_inference_batch` would shorten it.",
    "teacher": "More `teacher.gpus` or a larger `max_tokens_per_inference_batch` would shorten it.",
    "publish": "A faster link between the pools, or LoRA, would shorten it.",
    "page": "If memory allows, turn off `offload_model` or `offload_optimizer`; or give each role its own GPUs.",
    CONTROLLER: "That is reading rows, packing them and computing targets, on one CPU core.",
}
_OVERHEADS = {
    "start": ("Starting", "That counts for less in a longer job."),
    "validate": ("Validation", "Raise `eval_steps`, or lower `eval_iters`."),
    "save": ("Saving", "Raise `save_steps` or `save_minutes`."),
}


class Finding(NamedTuple):
    kind: str
    claim: str
    detail: str


def findings(record: UsageRecord) -> list[Finding]:
    of_steps = (_slowest_phase, _unhealthy_ranks, _idle_pools, _splits) if record.steps.count else ()
    return [finding for find in (*of_steps, _overheads) for finding in find(record)]


def causes(record: UsageRecord) -> ByPhase:
    """The steps' seconds by phase. Waiting for other threads counts for the phase that kept them busiest."""
    seconds, background = dict(record.steps.seconds), record.steps.background
    if background and "wait" in seconds:
        add(seconds, {_largest(background): seconds.pop("wait")})
    return seconds


def _largest(seconds: ByPhase) -> str:
    return max(seconds, key=seconds.__getitem__)


def _slowest_phase(record: UsageRecord) -> Iterator[Finding]:
    seconds, count = causes(record), record.steps.count
    name, whole = _largest(seconds), sum(seconds.values())
    measured = f"It takes {duration(seconds[name] / count)} of a step's {duration(whole / count)}."
    claim = f"The slowest phase is {name}: {seconds[name] / whole:.0%} of a step."
    yield Finding("phase", claim, f"{measured} {_REMEDIES.get(name, '')}".strip())


def _idle_pools(record: UsageRecord) -> Iterator[Finding]:
    seconds, pools = causes(record), record.steps.pools
    whole = sum(seconds.values())
    for roles, own in pools.items():
        if (idle := 1 - sum(own.values()) / whole) < 0.1:
            continue
        name = _largest({name: seconds[name] - own.get(name, 0) for name in seconds})
        busiest = max(pools, key=lambda pool: pools[pool].get(name, 0))
        if pools[busiest].get(name, 0) < seconds[name] / 2:
            awaited = "the controller" if name == CONTROLLER else f"the controller's part of {name}"
        elif busiest == roles:
            awaited = f"its own slowest rank in {name}"
        else:
            awaited = f"the {busiest} pool to {name if name in _VERBS else f'finish the {name} pass'}"
        yield Finding("idle", f"The {roles} pool is idle for {idle:.0%} of a step.", f"It mostly waits for {awaited}.")


def _splits(record: UsageRecord) -> Iterator[Finding]:
    steps = record.steps
    gpus = {roles: pool.gpus for roles, pool in record.pools.items() if pool.gpus and roles != JOINED}
    if len(gpus) < 2:
        return
    now = sum(steps.seconds.values()) / steps.count
    times = {
        roles: sum(steps.slowest.get(roles, {}).get(name, 0) for name in _SHARED_OUT) / steps.count for roles in gpus
    }
    together = max if record.max_lag else sum  # the pools work at once, or in turn
    floor = steps.background.get("reward", 0) / steps.count if record.max_lag else 0  # which no GPU shortens

    def cost(split: dict[str, int]) -> float:
        return max(floor, together(times[roles] * gpus[roles] / split[roles] for roles in gpus))

    best = min(_possible_splits(gpus, record), key=cost, default=gpus)
    if (then := max(now - cost(gpus), 0) + cost(best)) < now * _WORTHWHILE:
        keys = ", ".join(f"`{roles.split('+')[0]}.gpus: {count}`" for roles, count in best.items())
        kinds = {record.pools[roles].device for roles in gpus}
        detail = f"A step would take about {duration(then)} instead of {duration(now)}, if the work scales evenly."
        if len(kinds) > 1:
            detail += " Each pool is taken to keep its kind of GPU."
        yield Finding("split", f"Try {keys}.", detail)
    else:
        yield Finding("split", "No other split between the pools would be clearly faster.", "")
    overlapped = now - min(times["train"], times["rollout"]) if {"train", "rollout"} <= times.keys() else now
    if not record.max_lag and overlapped < now * _WORTHWHILE:
        detail = f"Sampling would overlap training, on weights one step old: about {duration(overlapped)} a step."
        yield Finding("lag", "The pools take turns. `max_lag: 1` lets them work at once.", detail)


def _possible_splits(gpus: dict[str, int], record: UsageRecord) -> Iterator[dict[str, int]]:
    """In which each pool suits its layout, and divides evenly over the fewest nodes that hold it."""
    total = sum(gpus.values())
    *first, last = (
        [count for count in range(pool.unit, total, pool.unit) if count % math.ceil(count / pool.per_node) == 0]
        for pool in map(record.pools.__getitem__, gpus)
    )
    for counts in itertools.product(*first):
        if (rest := total - sum(counts)) in last:
            yield dict(zip(gpus, (*counts, rest), strict=True))


def _unhealthy_ranks(record: UsageRecord) -> Iterator[Finding]:
    for check in (_faulty, _throttled, _slow):
        found = [
            (*verdict, f"{roles} rank {index} on {rank.node}")
            for roles, ranks in record.ranks.items()
            for index, rank in ranks.items()
            if (verdict := check(record, rank, [other for other in ranks.values() if other is not rank]))
        ]
        found.sort(key=lambda each: -each[0])
        for _, state, detail, name in found[:_MOST_RANKS]:
            yield Finding("rank", f"{name} {state}.", detail)
        if rest := [name for *_, name in found[_MOST_RANKS:]]:
            named = rest if len(rest) <= 12 else [*rest[:12], "..."]
            yield Finding("rank", f"So it is with {len(rest)} more ranks.", ", ".join(named))


Diagnosis = tuple[float, str, str] | None  # how bad it is, what it is, and the evidence


def _faulty(record: UsageRecord, rank: RankUsage, peers: list[RankUsage]) -> Diagnosis:
    if not rank.ecc_uncorrected:
        return None
    counts = f"{rank.ecc_uncorrected} uncorrected and {rank.ecc_corrected} corrected"
    return rank.ecc_uncorrected, "has memory errors", f"ECC counted {counts}. Avoid the node, and tell the site."


def _throttled(record: UsageRecord, rank: RankUsage, peers: list[RankUsage]) -> Diagnosis:
    """Most GPUs reach their power cap under load, so that counts only where the clock is lower than its peers'."""
    if rank.busy_samples < _FEWEST_SAMPLES:
        return None
    clock = rank.clock_mhz / rank.busy_samples
    clocks = [peer.clock_mhz / peer.busy_samples for peer in peers if peer.busy_samples >= _FEWEST_SAMPLES]
    usual = statistics.median(clocks or [clock])
    shares = {
        reason: share for reason, count in rank.throttled.items() if (share := count / rank.busy_samples) > _OFTEN
    }
    if clock > usual * _LOW_CLOCK and not shares.keys() - {"power cap"}:
        return None
    compared = f", and its peers at {usual:,.0f}" if clocks else ""
    detail = f"It runs at {clock:,.0f} MHz{compared}."
    detail += "".join(f" {reason.capitalize()} in {share:.0%} of its busy time." for reason, share in shares.items())
    if rank.hottest:
        detail += f" It reached {rank.hottest:.0f} °C."
    return usual / clock, "is throttled", detail


def _slow(record: UsageRecord, rank: RankUsage, peers: list[RankUsage]) -> Diagnosis:
    """It takes longer than its peers, and not because it is given more to do."""
    verdicts = []
    for name, (seconds, amount) in rank.work.items():
        others = [work for peer in peers if peer.stage == rank.stage and (work := peer.work.get(name, (0, 0)))[1]]
        if not (others and amount) or record.steps.count < _FEWEST_STEPS:
            continue
        usual = statistics.median(each for each, _ in others)
        ratio = seconds / amount / statistics.median(each / size for each, size in others)
        if ratio > _SLOW and seconds > usual * _SLOW and seconds - usual > 0.02 * sum(record.steps.seconds.values()):
            unit = "completion" if name == "generate" else "token"
            verdicts.append((ratio, "is slow", f"In {name} it takes {ratio:.1f} times as long a {unit} as its peers."))
    return max(verdicts, default=None)


def _overheads(record: UsageRecord) -> Iterator[Finding]:
    for name, (label, remedy) in _OVERHEADS.items():
        if (seconds := record.controller.get(name, 0)) > 0.15 * record.elapsed > 0:
            yield Finding("overhead", f"{label} took {seconds / record.elapsed:.0%} of the run.", remedy)
