"""Replaying the record of collectives.py under NCCL's rules, which are stricter than gloo's.

Each rank is one queue, in which a launch blocks until all its peers have reached it, as it may on a GPU with
CUDA_DEVICE_MAX_CONNECTIONS=1. Peers agree on the kind, type, size, root, reduction and splits. Tensors are contiguous.
"""

import collections
import json
import os
from pathlib import Path

from suite.memory.communicators import communicators
from suite.models.families import read_architecture

NCCL_TYPES = {"bool", "uint8", "int8", "int32", "int64", "float16", "bfloat16", "float32", "float64"}
AGREED = ("dtypes", "sizes", "root", "reduction")


class CollectiveFault(AssertionError):
    """NCCL would hang, fail or give wrong values."""


def check(trace):
    """Replay a run that had the probe, and check its communicators. Return the number of operations."""
    record = read_record(trace.folder)
    assert len(record) == sum(pool.gpus for pool in trace.config.pools), "a worker ran without the probe"
    count = replay(record)
    check_communicators(record, trace.config)
    if tally := os.environ.get("HETSUITE_REPLAY_TALLY"):  # a file that gets each run's count
        with Path(tally).open("a") as file:
            print(count, trace.folder.name, file=file)
    return count


def read_record(folder):
    """Each worker's launches."""
    return {
        path.stem.removeprefix("collectives-"): [json.loads(line) for line in path.read_text().splitlines()]
        for path in sorted(folder.glob("collectives-*.jsonl"))
    }


def replay(record):
    """Raise at the first fault. Return the number of operations."""
    count = 0
    for worker, launches in record.items():
        for operation in _operations(launches):
            count += 1
            if not operation["contiguous"]:
                raise CollectiveFault(f"{worker} passes a tensor that is not contiguous: {operation}")
            if not NCCL_TYPES.issuperset(operation["dtypes"]):
                raise CollectiveFault(f"{worker} passes a type that NCCL lacks: {operation}")

    queues = {worker: collections.deque(list(each) for each in launches if each) for worker, launches in record.items()}
    while any(queues.values()):
        meeting = _next_meeting(queues)
        if not meeting:
            waits = "".join(f"\n{worker}: {queue[0]}" for worker, queue in queues.items() if queue)
            raise CollectiveFault(f"deadlock; the workers wait in:{waits}")
        _check_agreement([operation for _, operation in meeting])
        for worker, operation in meeting:
            queues[worker][0].remove(operation)
            if not queues[worker][0]:
                queues[worker].popleft()
    return count


def check_communicators(record, config):
    """All are made before the models load, none is made for nothing, and the memory plan counts them rightly."""
    used = set()
    made = {}
    for worker, launches in record.items():
        made[worker] = {each["communicator"] for each in _operations(launches) if each["starting"]}
        later = {each["communicator"] for each in _operations(launches) if not each["starting"]}
        if late := later - made[worker]:
            raise CollectiveFault(f"{worker} first uses {sorted(late)} after its models began to load")
        used |= later
    models = {name: read_architecture(Path(folder)) for name, folder in config.models.items()}
    for pool in config.pools:
        busiest = max((made[f"{pool.name}-{rank}"] for rank in range(pool.gpus)), key=len)
        if config.runtime.transport == "gloo":
            busiest = {name for name in busiest if "link" not in name}
        planned = communicators(config, models, pool)
        if len(busiest) != len(planned):
            raise CollectiveFault(f"the {pool.name} pool makes {sorted(busiest)}, but the plan counts {planned}")
        # Joining uses the pool's own group and the links.
        joined = {f"{pool.name} group 0", "weights link", "teacher link"}
        if idle := made[f"{pool.name}-0"] - used - joined:
            raise CollectiveFault(f"the {pool.name} pool makes {sorted(idle)} and never uses them")


def _operations(launches):
    return (operation for launch in launches for operation in launch)


def _next_meeting(queues):
    """The workers and operations of a transfer that all its ranks have reached, in the order of their ranks."""
    waiting = collections.defaultdict(dict)
    for worker, queue in queues.items():
        for operation in queue[0] if queue else ():
            key, needed = (operation["communicator"],), operation["ranks"]
            if operation["kind"] == "send":
                key, needed = (*key, operation["rank"], operation["peer"]), 2
            elif operation["kind"] == "recv":
                key, needed = (*key, operation["peer"], operation["rank"]), 2
            arrived = waiting[key]
            arrived.setdefault(operation["rank"], (worker, operation))  # a batch's sends to one peer go in order
            if len(arrived) == needed:
                return [arrived[rank] for rank in sorted(arrived)]
    return None


def _check_agreement(operations):
    first = operations[0]
    for field in AGREED if "peer" in first else ("kind", *AGREED):
        if any(operation.get(field) != first.get(field) for operation in operations):
            raise CollectiveFault(f"peers disagree on {field}: {operations}")
    if "sends" in first:
        sends = [operation["sends"] for operation in operations]
        receives = [operation["receives"] for operation in operations]
        if sends != [list(column) for column in zip(*receives, strict=True)]:
            raise CollectiveFault(f"peers disagree on splits: they send {sends} and receive {receives}")
