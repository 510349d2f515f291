"""What Slurm says of a queued or running job, without the accounting database."""

import time
from collections.abc import Sequence
from dataclasses import dataclass

from launchers.slurm import cluster
from suite.common.errors import RunError
from suite.config.slurm import seconds

_ENDED = set("COMPLETED FAILED CANCELLED TIMEOUT NODE_FAIL OUT_OF_MEMORY BOOT_FAIL DEADLINE PREEMPTED".split())  # noqa: SIM905
_FIELDS = "JobID HetJobID HetJobOffset State RestartCnt BatchFlag PreemptTime TimeLeft NodeList Reason".split()  # noqa: SIM905
_PAUSE_SECONDS = 60.0


@dataclass(frozen=True)
class ComponentState:
    """One component of a job."""

    state: str
    restarts: int
    batch: bool
    preempted: bool
    seconds_left: int | None
    nodes: str
    reason: str


@dataclass(frozen=True)
class JobState:
    parts: list[ComponentState]  # none once Slurm has forgotten the job

    @property
    def ended(self) -> bool:
        return all(part.state in _ENDED for part in self.parts)

    @property
    def batch(self) -> bool:
        return any(part.batch for part in self.parts)

    @property
    def state(self) -> str | None:
        """Of the first component, which holds the controller."""
        return self.parts[0].state if self.parts else None

    @property
    def restarts(self) -> int:
        """Of the first component, as in SLURM_RESTART_COUNT. A preemption with a grace time gives the others more."""
        return self.parts[0].restarts if self.parts else 0

    @property
    def running(self) -> bool:
        return {part.state for part in self.parts} == {"RUNNING"}

    @property
    def stuck(self) -> bool:
        """Losing the first component's node can requeue that one alone, which then waits for ever."""
        return self.state == "PENDING" and any(part.state in _ENDED for part in self.parts)

    @property
    def evicted(self) -> bool:
        """Whether it is being ended by the cluster, and not by its user."""
        return any(
            part.preempted or {part.state, part.reason} & {"TIMEOUT", "NODE_FAIL", "PREEMPTED", "TimeLimit", "NodeDown"}
            for part in self.parts
        )

    @property
    def seconds_left(self) -> int | None:
        return min((part.seconds_left for part in self.parts if part.seconds_left is not None), default=None)

    def __str__(self) -> str:
        shown = (part.state if part.reason == "None" else f"{part.state} ({part.reason})" for part in self.parts)
        return ", ".join(dict.fromkeys(shown)) or "no longer known to Slurm"


class Pace:
    """When a loop may ask Slurm again. All of a site's users share slurmctld, so that is once a minute."""

    def __init__(self) -> None:
        self._asked, self._short_pause = -float("inf"), 1.0

    def is_due(self, hurry: bool = False) -> bool:
        """With `hurry`, a change is about to come: the pauses start at a second, and grow."""
        if time.monotonic() - self._asked < (self._short_pause if hurry else _PAUSE_SECONDS):
            return False
        self._asked = time.monotonic()
        self._short_pause = min(_PAUSE_SECONDS, self._short_pause * 1.5) if hurry else 1.0
        return True


def job_state(job_id: str) -> JobState | None:
    """None if Slurm does not answer."""
    return job_states([job_id]).get(job_id)


def job_states(job_ids: Sequence[str]) -> dict[str, JobState]:
    """Empty if Slurm does not answer."""
    if not job_ids:
        return {}
    jobs, columns = ",".join(job_ids), ",".join(f"{field}:|" for field in _FIELDS)
    try:
        listing = cluster.ask(
            "squeue", "--noheader", "--all", "--states=all", f"--jobs={jobs}", f"--Format={columns}", timeout=30
        )
    except RunError as error:
        return dict.fromkeys(job_ids, JobState([])) if "Invalid job id" in str(error) else {}
    found: dict[str, dict[int, ComponentState]] = {job_id: {} for job_id in job_ids}
    for line in listing.splitlines():
        own, leader, offset, state, restarts, batch, preempted, left, nodes, reason = line.split("|")[: len(_FIELDS)]
        for job_id in found.keys() & {own, leader}:  # and not another task of its array
            found[job_id][int(offset) if offset.isdigit() else 0] = ComponentState(
                state, int(restarts), batch != "0", preempted[:1].isdigit(), _seconds_left(left), nodes, reason
            )
    return {job_id: JobState([parts[offset] for offset in sorted(parts)]) for job_id, parts in found.items()}


def has_lost_nodes(job: JobState) -> bool:
    """Slurm marks a silent node with a star, minutes before it sets it down."""
    nodes = ",".join(part.nodes for part in job.parts if part.nodes)
    try:
        states = cluster.ask("sinfo", "--noheader", "--all", "--format=%t", f"--nodes={nodes}").split()
    except RunError:
        return False
    return any(state.endswith("*") or state.startswith("down") for state in states)


def _seconds_left(text: str) -> int | None:
    if text == "INVALID":  # as Slurm calls a negative time
        return 0
    return seconds(text) if text[:1].isdigit() else None
