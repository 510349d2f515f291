"""What the user is told when a worker dies, fails or hangs."""

import collections
import contextlib
import re
import signal
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from suite.common.errors import FULL_DISK, ConfigError, RunError, WorkerFault
from suite.rpc.launcher import worker_log
from suite.rpc.messages import Failure

if TYPE_CHECKING:
    from suite.rpc.workers import Worker

_LESS_MEMORY = (
    "Lower `max_tokens_per_microbatch`, set `recompute_granularity: full`, or split the model over more GPUs; "
    "`hetsuite plan` estimates each phase. Then run again to resume."
)


def failure(worker: "Worker", report: Failure) -> Exception:
    if report.kind == "config":
        return ConfigError(report.text)
    text = f"{worker} failed:\n{report.text.rstrip()}"
    if report.kind == "disk":
        return RunError(f"{text}\n{FULL_DISK}")
    if report.kind == "memory":
        return WorkerFault(text, "it ran out of memory", _LESS_MEMORY)
    return WorkerFault(text, text.splitlines()[-1])


def death(worker: "Worker", logs: Path) -> WorkerFault:
    status = worker.process.poll() if worker.process else None
    text = f"{worker} died"
    if status and status < 0:
        text += f" from {signal.Signals(-status).name}"
    elif status:
        text += f" with exit status {status}"
    if status in (-signal.SIGKILL, 128 + signal.SIGKILL):
        text += ". Unless someone killed it, the node or the job probably ran out of memory"
    for path in (worker_log(logs, worker.pool.name, worker.rank), logs / f"{worker.pool.name}-start.log"):
        with contextlib.suppress(OSError), path.open("rb") as file:
            file.seek(max(0, path.stat().st_size - 40_000))
            end = file.read().decode(errors="replace")
            end = re.sub(r"(?m)^Extension modules: .*", "", end)  # after a crash's stack, and longer than it
            if lines := end[-4000:].splitlines()[-30:]:
                text += f"\nThe end of {path}:\n" + "\n".join(f"  {line}" for line in lines)
    never_started = not worker.channel and status and 0 < status < 128
    return WorkerFault(text, f"it could not start (exit status {status})" if never_started else None)


def hang(stacks: dict["Worker", str | None], phase: str, seconds: float, key: str) -> WorkerFault:
    """The workers that are silent, or else the fewest that are in one place, are those that the others wait for."""
    culprits = next(iter(_by_stack(stacks).values()), [])
    return WorkerFault(
        f"no progress for {seconds:g} s in the phase {phase}: {_names(culprits)} did not arrive. "
        f"If the work is only slow, raise `{key}`.\n{describe_stacks(stacks)}"
    )


def describe_stacks(stacks: dict["Worker", str | None]) -> str:
    silent = "  no answer: not yet started, frozen, or inside a call that holds Python's lock\n"
    return "".join(f"{_names(workers)}:\n{stack or silent}" for stack, workers in _by_stack(stacks).items()).rstrip()


def _by_stack(stacks: dict["Worker", str | None]) -> dict[str | None, list["Worker"]]:
    groups = collections.defaultdict(list)
    for worker, stack in stacks.items():
        groups[stack].append(worker)
    return dict(sorted(groups.items(), key=lambda group: (group[0] is not None, len(group[1]))))


def _names(workers: Sequence["Worker"]) -> str:
    named = ", ".join(map(str, workers[:8]))
    return f"{named} and {len(workers) - 8} more" if len(workers) > 8 else named
